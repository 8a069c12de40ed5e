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
    double_q: bool = False
    bootstrap_on_timeout: bool = False
    min_replay_history: int = 20_000
    update_period: int = 4
    target_update_period: int = 8_000
    epsilon_train: float = 0.01
    epsilon_eval: float = 0.001
    epsilon_decay_period: int = 250_000
    epsilon_schedule: Literal["linear", "constant"] | None = None  # None: linear, from 1 to epsilon_train.
    replay_scheme: Literal["uniform", "prioritized"] = "uniform"
    replay_capacity: int = 1_000_000
    batch_size: int = 32


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    name: Literal["adam", "rmsprop"] = "rmsprop"
    learning_rate: float = 2.5e-4
    eps: float = 1e-5
    beta1: float = 0.9  # This and beta2 are Adam's; the rest are RMSProp's.
    beta2: float = 0.999
    decay: float = 0.95
    momentum: float = 0.0
    centered: bool = True
    initial_scale: float = 1.0  # Of the mean square: 1 in TensorFlow, and 0 in Dopamine's JAX agents.

    def build(self) -> optax.GradientTransformation:
        if self.name == "adam":
            return adam(self.learning_rate, self.beta1, self.beta2, self.eps)
        return rmsprop(
            self.learning_rate, self.decay, self.eps, self.centered, self.initial_scale, self.momentum
        )
