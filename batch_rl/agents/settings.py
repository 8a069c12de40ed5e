"""What an agent is configured by. The defaults are the 2019 protocol's, and all periods are in steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import optax

from batch_rl.agents.exploration import epsilon_greedy
from batch_rl.agents.interfaces import Exploration, Loss
from batch_rl.kernels.optimizers import adam, rmsprop


@dataclass(frozen=True, kw_only=True)
class Agent:
    name: str = "dqn"  # Chooses the network, loss and optimiser that are not bound, and labels the run.
    network: Callable[..., Any] | None = None  # Called with num_actions=...; returns a Flax module.
    torso: Callable[[], Any] | None = None  # Returns a Flax module, which replaces the network's own torso.
    loss: Loss | None = None
    exploration: Exploration = epsilon_greedy
    gamma: float = 0.99
    update_horizon: int = 1
    # If set, the horizon starts here, and moves geometrically to `update_horizon` over the decay period.
    first_update_horizon: int | None = None
    horizon_decay_period: int = 250_000
    double_q: bool = False
    bootstrap_on_timeout: bool = False
    min_replay_history: int = 20_000
    update_period: int = 4
    target_update_period: int = 8_000
    epsilon_train: float = 0.01
    epsilon_eval: float = 0.001
    epsilon_decay_period: int = 250_000
    epsilon_schedule: Literal["linear", "constant"] | None = None  # None: linear, from 1 to epsilon_train.
    replay_scheme: Literal["uniform", "prioritized", "rollout"] = "uniform"
    replay_capacity: int = 1_000_000
    batch_size: int = 32
    # These three belong to the "rollout" scheme, which has no replay buffer and no target network.
    rollout_length: int = 32  # Steps of each emulator.
    rollout_epochs: int = 2
    q_lambda: float = 0.65

    @property
    def longest_horizon(self) -> int:
        return max(self.update_horizon, self.first_update_horizon or 1)

    def horizon_at(self, step: int) -> int:
        """The n of the n-step returns, after that many steps of an online run."""
        first = self.first_update_horizon or self.update_horizon
        return round(first * (self.update_horizon / first) ** min(1, step / self.horizon_decay_period))

    @property
    def uses_rollouts(self) -> bool:
        return self.replay_scheme == "rollout"

    @property
    def steps_per_update(self) -> float:
        return self.batch_size / self.rollout_epochs if self.uses_rollouts else self.update_period


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    name: Literal["adam", "radam", "rmsprop"] = "rmsprop"
    learning_rate: float | Callable[[Any], Any] = 2.5e-4  # Or a function of the number of updates so far.
    eps: float = 1e-5
    beta1: float = 0.9  # This and beta2 are Adam's and RAdam's; the next four are RMSProp's.
    beta2: float = 0.999
    decay: float = 0.95
    momentum: float = 0.0
    centered: bool = True
    initial_scale: float = 1.0  # Of the mean square: 1 in TensorFlow, and 0 in Dopamine's JAX agents.
    # A longer gradient, over all the weights together, is scaled down to this.
    max_grad_norm: float | None = None

    def build(self) -> optax.GradientTransformation:
        rule = self._rule()
        return (
            optax.chain(optax.clip_by_global_norm(self.max_grad_norm), rule) if self.max_grad_norm else rule
        )

    def _rule(self) -> optax.GradientTransformation:
        if self.name == "adam":
            return adam(self.learning_rate, self.beta1, self.beta2, self.eps)
        if self.name == "radam":
            return optax.radam(self.learning_rate, self.beta1, self.beta2, self.eps)
        return rmsprop(
            self.learning_rate, self.decay, self.eps, self.centered, self.initial_scale, self.momentum
        )
