"""An agent of a user's own, with each kind of part written as the manual of version 0.2.0 shows it."""

import flax.linen as nn
import gin
import jax.numpy as jnp
import numpy as np
import optax

from batch_rl.agents import LossInputs, Network, dqn_loss, random_shift


@gin.configurable
class SmallTorso(nn.Module):
    width: int = 256

    @nn.compact
    def __call__(self, states, training):
        x = nn.relu(nn.Conv(4, (8, 8), 4)(states / 255))
        x = nn.relu(nn.Dense(self.width)(x.reshape(len(x), -1)))
        return nn.Dropout(0.1, deterministic=not training)(x)


@gin.configurable
class OwnHead(Network):
    def head(self, features):
        return nn.Dense(self.num_actions)(features)


@gin.configurable
def consistent_loss(inputs: LossInputs, weight: float = 0.1):
    shifted = inputs.apply(random_shift(inputs.state, inputs.key))
    gap = jnp.square(shifted.q_values - inputs.online.q_values).mean(axis=1)
    return dqn_loss(inputs, loss_type="huber") + weight * gap, {"gap": gap}


@gin.configurable
def nesterov_adam(rate: float = 3e-4):
    return optax.nadam(rate, eps=1.5e-4)


@gin.configurable
def boltzmann(preferences: np.ndarray, epsilon: float) -> np.ndarray:
    odds = np.exp(preferences - preferences.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
