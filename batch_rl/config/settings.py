"""The settings of a run that are not the agent's, and the resolved configuration that holds them all."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from batch_rl.agents.compute import ComputePath
from batch_rl.agents.settings import Agent, Optimizer


@dataclass(frozen=True, kw_only=True)
class Runner:
    seed: int = 0
    num_iterations: int = 200
    training_steps: int = 250_000
    evaluation_steps: int = 125_000
    max_steps_per_episode: int | None = None  # None: 27,000 online, and the dataset's offline.
    num_envs: int = 1
    num_eval_envs: int = 8
    eval_noop_max: int = 0  # Frames.
    policy_period: int = 10  # Iterations.
    behaviour_policy: str | None = None  # A saved policy that acts, frozen, in place of a learner.
    compute_path: ComputePath = "auto"
    num_workers: int | None = None  # Emulator processes. None: by the cores.
    concurrent_evaluation: bool | None = None  # None: if cores are free.


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Offline, the dataset says all of this, and only `sticky_actions` can differ from it."""

    game_name: str | None = None
    gym_id: str | None = None
    sticky_actions: bool | None = None  # None: on for Atari online, and the dataset's offline.
    frame_skip: int | None = None  # None: 4.
    screen_size: int | None = None  # None: 84.
    stack_size: int | None = None  # None: 4 for Atari, and 1 otherwise.


@dataclass(frozen=True, kw_only=True)
class OfflineData:
    subset: str = "all"
    preload: bool = False
    allow_mixed: bool = False


@dataclass(frozen=True, kw_only=True)
class Config:
    runner: Runner
    environment: Environment
    agent: Agent
    optimizer: Optimizer
    data: OfflineData
    bindings: dict[str, str]  # Every effective binding, in gin's syntax.
    imports: tuple[str, ...]  # Users' modules.
    notes: tuple[str, ...]  # What the user should know about how the files were read.
    # Build and run the agent inside `with config.activated():`, where the user's configurables get their bindings.
    activated: Callable[[], AbstractContextManager[None]]

    @property
    def text(self) -> str:
        """A gin file that loads as this same configuration."""
        lines = [f"import {module}" for module in self.imports]
        group = None
        for name, value in self.bindings.items():
            if lines and group != name.rpartition(".")[0]:
                lines.append("")
            group = name.rpartition(".")[0]
            lines.append(f"{name} = {value}")
        return "\n".join(lines) + "\n"
