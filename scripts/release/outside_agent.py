"""A user's own network, loss and exploration, written against version 0.1.2."""

import flax.linen as nn
import gin
import jax
import numpy as np

from batch_rl.agents import LossInputs, NatureTorso, dqn_loss, select


@gin.configurable
class Narrow(nn.Module):
    num_actions: int
    width: int = 1

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        return nn.Dense(self.num_actions)(nn.relu(nn.Dense(self.width)(NatureTorso()(states))))


@gin.configurable
def small_values_loss(inputs: LossInputs, weight: float = 0.0) -> tuple[jax.Array, dict[str, jax.Array]]:
    size = select(inputs.online.q_values, inputs.action) ** 2
    return dqn_loss(inputs, loss_type="huber") + weight * size, {"size": size}


@gin.configurable
def boltzmann(preferences: np.ndarray, epsilon: float) -> np.ndarray:
    odds = np.exp(preferences - preferences.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
