"""The settings of an agent, which gin binds as `Agent.<name>`. docs/settings.md describes each one.

The defaults are the 2019 protocol's. All periods are in steps, and a step is one action in one emulator.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from batch_rl.agents.exploration import epsilon_greedy
from batch_rl.agents.interfaces import Augmentation, Exploration, Loss
from batch_rl.agents.parts import Count, PartBindings, Range, Share


@dataclass(frozen=True, kw_only=True)
class Agent:
    name: str = "dqn"  # Chooses the network, loss and optimiser that are not bound, and labels the run.
    network: Callable[..., Any] | None = None  # Called with num_actions=...; returns a Flax module.
    torso: Callable[[], Any] | None = None  # Returns a Flax module, which replaces the network's own torso.
    loss: Loss | None = None
    exploration: Exploration = epsilon_greedy
    # Changes the states of each training batch, but never the states that the agent acts in.
    augment: Augmentation | None = None
    gamma: Share = 0.99
    update_horizon: Annotated[int, Range(1, 1000)] = 1  # The n of the n-step returns.
    # If set, the horizon starts here, and moves geometrically to `update_horizon` over the decay period.
    first_update_horizon: Annotated[int, Range(1, 1000)] | None = None
    horizon_decay_period: Count = 250_000
    # That horizon falls no lower than this share of the mean number of steps from one reward to the next.
    reward_gap_share: Share = 0.0
    double_q: bool = False
    # If False, the time limit ends a return as a game over does. None: False for Atari, as in 2019, and else True.
    bootstrap_on_timeout: bool | None = None
    min_replay_history: int = 20_000  # The steps that are played before the first update.
    update_period: Count = 4
    target_update_period: Count = 8_000
    epsilon_train: Share = 0.01
    epsilon_eval: Share = 0.001
    epsilon_decay_period: int = 250_000
    # "linear" falls from 1 to epsilon_train. None: "constant" in a run that begins from a policy, and else "linear".
    epsilon_schedule: Literal["linear", "constant"] | None = None
    replay_scheme: Literal["uniform", "prioritized", "rollout"] = "uniform"
    # In a prioritised replay, the cap on the square root of a step's loss.
    max_priority: Annotated[float, Range(1e-5, 1e5)] | None = None
    replay_capacity: Annotated[int, Range(1, 10**9)] = 1_000_000
    batch_size: Annotated[int, Range(1, 65_536)] = 32
    offline_share: Share = 0.0  # In an online run, the share of each batch that is drawn from fixed data.
    # The next three belong to the "rollout" scheme (PQN), which has no replay buffer and no target network.
    rollout_length: Annotated[int, Range(1, 10_000)] = 32  # The steps of each emulator in one rollout.
    rollout_epochs: Annotated[int, Range(1, 100)] = 2  # The passes that the learner makes over each rollout.
    q_lambda: Share = 0.65
    # Not a setting: the config's bindings of losses and networks, for the calls that the parts above make.
    part_bindings: PartBindings = field(default_factory=PartBindings, compare=False)

    @property
    def longest_horizon(self) -> int:
        return max(self.update_horizon, self.first_update_horizon or 1)

    def horizon_at(self, step: int, reward_gap: float) -> int:
        """Returns the n of the n-step returns after `step` steps of an online run, with rewards this far apart."""
        first = self.first_update_horizon or self.update_horizon
        scheduled = first * (self.update_horizon / first) ** min(1, step / self.horizon_decay_period)
        return round(max(scheduled, min(first, self.reward_gap_share * reward_gap)))

    @property
    def offline_rows(self) -> int:
        """How many of a batch's transitions are drawn from fixed data in an online run."""
        return round(self.offline_share * self.batch_size)

    @property
    def uses_rollouts(self) -> bool:
        return self.replay_scheme == "rollout"

    @property
    def steps_per_update(self) -> float:
        return self.batch_size / self.rollout_epochs if self.uses_rollouts else self.update_period
