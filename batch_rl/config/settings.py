"""The settings of a run that are not the agent's, and the resolved configuration that holds them all."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from batch_rl.agents.compute import Compute, ComputePath, Precision, choose_compute
from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.settings import Agent
from batch_rl.config.text import gin_text
from batch_rl.dataset.reader import Preload
from batch_rl.system.modules import Source

ATARI_OPTIONS = ("full_action_space", "mode", "difficulty", "sticky_probability", "noop_max")


@dataclass(frozen=True, kw_only=True)
class Runner:
    seed: int = 0
    num_iterations: int = 200
    training_steps: int = 250_000
    evaluation_steps: int = 125_000
    max_steps_per_episode: int | None = None  # None: 27,000 online, and the dataset's offline.
    num_envs: int = 1
    num_eval_envs: int = 8
    eval_noop_max: int = 0  # Frames. 0: as in Environment.noop_max.
    policy_period: int = 10  # Iterations.
    behaviour_policy: str | None = None  # A saved policy that acts, frozen, in place of a learner.
    compute_path: ComputePath = "auto"
    num_workers: int | None = None  # Emulator processes. None: by the cores.
    concurrent_evaluation: bool | None = None  # None: if cores are free.
    precision: Precision | None = None  # None: float32.
    deterministic: bool | None = None  # None: True.
    device_replay_gb: float | None = None  # The most that frames may take there. None: half of what is free.

    def compute(self) -> Compute:
        return choose_compute(self.compute_path, self.precision, self.deterministic)


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Offline, the dataset says all of this. Evaluation may differ in stickiness, mode, difficulty and no-ops."""

    game_name: str | None = None
    gym_id: str | None = None
    sticky_actions: bool | None = None  # None: on for Atari online, and the dataset's offline.
    frame_skip: int | None = None  # None: 4.
    screen_size: int | None = None  # None: 84.
    stack_size: int | None = None  # None: 4 for Atari, and 1 otherwise.
    full_action_space: bool | None = None  # None: the game's minimal set.
    mode: int | None = None  # This and the difficulty are ALE's. None: the game's default.
    difficulty: int | None = None
    sticky_probability: float | None = None  # None: 0.25, if sticky actions are on.
    noop_max: int | None = None  # Frames. None: 0.
    terminal_on_life_loss: bool = False  # Online only. It ends the learner's return, and never the episode.


@dataclass(frozen=True, kw_only=True)
class OfflineData:
    subset: str = "all"
    preload: Preload = False
    allow_mixed: bool = False


@dataclass(frozen=True, kw_only=True)
class Config:
    offline: bool  # An online run may learn from fixed data too, but it also plays.
    runner: Runner
    environment: Environment
    agent: Agent
    optimizer: Optimizer
    data: OfflineData
    bindings: dict[str, str]  # Every effective binding, in gin's syntax.
    imports: tuple[str, ...]  # Users' modules.
    own_defaults: dict[str, str]  # The defaults of the user's configurables, whether or not they are bound.
    sources: dict[str, Source]  # Of the user's modules, and of those that they import.
    code: dict[str, str]  # Checksums of the user's code, as the manifest records them.
    corrected: dict[str, Any]  # The former values of the agent's defaults that a release has corrected.
    notes: tuple[str, ...]  # What the user should know about how the files were read.
    # Build and run the agent inside `with config.activated():`, where the user's configurables get their bindings.
    activated: Callable[[], AbstractContextManager[None]]

    @property
    def text(self) -> str:
        """A gin file that loads as this same configuration."""
        return gin_text(self.imports, self.bindings)

    def as_begun(self, recorded: Mapping[str, str]) -> "Config":
        """The config for a run with these recorded settings. It keeps any former default that it began with."""
        kept = {
            name: old for name, old in self.corrected.items() if recorded.get(f"Agent.{name}") == repr(old)
        }
        notes = [
            f"This run began with Agent.{name} = {old}, and keeps it. New runs use {getattr(self.agent, name)}."
            for name, old in kept.items()
        ]
        return dataclasses.replace(
            self,
            agent=dataclasses.replace(self.agent, **kept),
            bindings={**self.bindings, **{f"Agent.{name}": repr(old) for name, old in kept.items()}},
            notes=(*self.notes, *notes),
        )
