"""A network that costs almost nothing, so that what is left to time is the host's share of the loop."""

import flax.linen as nn
import gin
import jax


@gin.configurable
class NearFree(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        return nn.Dense(self.num_actions)(states[:, 40:44, 40:44].reshape(len(states), -1) / 255)
