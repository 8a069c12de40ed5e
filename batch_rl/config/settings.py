"""The settings of a run that are not the agent's, and the resolved configuration that holds them all."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Annotated, Any

from batch_rl.agents.compute import Compute, ComputePath, Precision, choose_compute
from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.parts import Count, Range
from batch_rl.agents.settings import Agent
from batch_rl.config._statements import ARGUMENTS, FLAG, Binding
from batch_rl.config.text import gin_text
from batch_rl.sampling.index import Preload
from batch_rl.usercode.modules import Source
from batch_rl.usercode.trust import ImportGuard

ATARI_OPTIONS = ("full_action_space", "mode", "difficulty", "sticky_probability", "noop_max")


@dataclass(frozen=True, kw_only=True)
class Runner:
    """A run's length, its evaluation, and how it is computed. docs/settings.md describes each setting."""

    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    num_iterations: Annotated[int, Range(1, 100_000)] = 200
    training_steps: int = 250_000  # Steps per iteration.
    evaluation_steps: int = 125_000  # Steps per iteration. 0 turns evaluation off.
    max_steps_per_episode: Count | None = None  # None: 27,000 online, and the dataset's offline.
    num_envs: Annotated[int, Range(1, 1024)] = 1
    num_eval_envs: Annotated[int, Range(1, 1024)] = 8
    # The most no-op frames that begin an evaluation episode. 0: as in training. None: see `evaluation_noops`.
    eval_noop_max: int | None = None
    policy_period: Count = 10  # The iterations between policies that are kept for good.
    behaviour_policy: str | None = None  # A saved policy that acts, frozen, in place of a learner.
    compute_path: ComputePath = "auto"
    num_workers: int | None = None  # The number of emulator processes. None: chosen from the cores.
    num_threads: Count | None = None  # The most that the CPU kernels use. None: one per core.
    # Whether to evaluate while the next iteration trains. None: if there is an accelerator and cores to spare.
    concurrent_evaluation: bool | None = None
    precision: Precision | None = None  # None: JAX's own setting, or else float32.
    deterministic: bool | None = None  # None: True, unless XLA_FLAGS says otherwise.
    command_buffers: bool = False  # Whether a GPU's CUDA graphs hold all kernels, and run them side by side.
    # The most device memory that the replay's frames may take. None: half of what is free.
    device_replay_gb: float | None = None

    def compute(self) -> Compute:
        return choose_compute(
            self.compute_path, self.precision, self.deterministic, self.command_buffers, self.num_threads
        )


@dataclass(frozen=True, kw_only=True)
class Environment:
    """The game, and how it is played.

    An offline run takes these settings from its dataset. It may bind other sticky actions, mode, difficulty or
    no-ops for its evaluation.
    """

    game_name: str | None = None
    gym_id: str | None = None
    sticky_actions: bool | None = None  # None: on for Atari online, and the dataset's offline.
    frame_skip: Annotated[int, Range(1, 255)] | None = None  # None: 4, or what the game's id says.
    screen_size: Annotated[int, Range(8, 512)] | None = None  # None: 84.
    stack_size: Annotated[int, Range(1, 64)] | None = None  # None: 4 for Atari, and 1 otherwise.
    full_action_space: bool | None = None  # None: the game's minimal set.
    mode: int | None = None  # This and the difficulty are ALE's. None: the game's default.
    difficulty: int | None = None
    sticky_probability: float | None = None  # None: 0.25, if sticky actions are on.
    noop_max: int | None = None  # The most no-op frames that begin an episode. None: 0.
    # Online only. A lost life ends the learner's return, but never the episode.
    terminal_on_life_loss: bool = False


@dataclass(frozen=True, kw_only=True)
class OfflineData:
    """Which part of the fixed data a run learns from, and how it is read."""

    subset: str = "all"  # The steps to learn from, such as "paper:1%". See docs/datasets.md.
    preload: Preload = False  # True keeps the compressed shards in memory, and "decoded" their frames.
    allow_mixed: bool = False


@dataclass(frozen=True, kw_only=True)
class Given:
    """What a config's files and flags say, checked one by one but with no default filled in."""

    name: str  # The agent's.
    offline: bool
    preset: Mapping[str, Any]  # The defaults that the agent's name brings.
    values: Mapping[str, Any]  # The bindings of batch_rl's own parameters, by names such as "Agent.gamma".
    users: Sequence[Binding]  # Those of the user's configurables.
    places: Mapping[str, str]  # Where each name of either kind was last bound, such as a file and line.
    deliberate: frozenset[str]  # The names that the user bound, and not a file that batch_rl ships or wrote.
    imports: tuple[str, ...]
    guard: ImportGuard | None  # The run folders that the config came from, if any.
    notes: tuple[str, ...]
    forced: Mapping[str, Any] = field(default_factory=dict)  # From `with_values`. They win over all else.

    def is_typed(self, name: str) -> bool:
        """Whether a flag or an argument binds this name, so that it belongs to this one command."""
        return self.places.get(name) in (FLAG, ARGUMENTS)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that configures one run, checked and with all defaults filled in.

    `load_config` builds it. To change a setting, use `with_values`, since `settle` builds it again from `given`.
    """

    offline: bool  # True if the run learns only from fixed data. An online run may mix some in.
    runner: Runner
    environment: Environment
    agent: Agent
    optimizer: Optimizer
    data: OfflineData
    bindings: dict[str, str]  # Every effective binding, in gin's syntax.
    imports: tuple[str, ...]  # The user's modules that the config imports.
    own_defaults: dict[str, str]  # The defaults of the user's configurables, whether or not they are bound.
    sources: dict[str, Source]  # The source of the user's modules, and of those that they import.
    code: dict[str, str]  # Checksums of the user's code, as the manifest records them.
    given: Given
    unread: dict[str, str] = field(default_factory=dict)  # From `check_reads`: each idle binding, and why.
    # The bindings that have an effect only if the run's code happens to call their function or class.
    indirect: frozenset[str]
    resumes: bool = False  # Whether `settle` found that the run has begun.
    notes: tuple[str, ...]  # What the user should know about how the files were read.
    # Build and run the agent inside `with config.activated():`, where the user's configurables get their bindings.
    activated: Callable[[], AbstractContextManager[None]]

    @property
    def text(self) -> str:
        """A gin file that loads as this same configuration."""
        return gin_text(self.imports, self.bindings)
