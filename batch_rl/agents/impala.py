"""The residual torso of Espeholt et al. 2018, "IMPALA: Scalable Distributed Deep-RL"."""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp

from batch_rl.agents.images import as_planes
from batch_rl.agents.parts import bindable
from batch_rl.agents.ranges import Range
from batch_rl.errors import UserError

_CHANNELS = (16, 32, 32)
_XAVIER = nn.initializers.xavier_uniform()


@bindable
class ImpalaTorso(nn.Module):
    """Maps states (batch, height, width, stack) with values 0-255 to (batch, hidden_size) features.

    It is Dopamine's `ImpalaEncoder` and a dense layer. Each of its three stages halves the image, and then applies
    two residual blocks.

    Attributes:
        width: multiplies the 16, 32 and 32 channels of the stages.
        hidden_size: the units of the dense layer. With 0 there is none, and the features are the last stage's.
    """

    width: Annotated[int, Range(1, 64)] = 1
    hidden_size: Annotated[int, Range(0, 65_536)] = 512

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        states = as_planes(states)
        if states.ndim != 4:
            raise UserError(
                f"ImpalaTorso needs frames, and these states have the shape {states.shape[1:]}. Drop Agent.torso."
            )
        x = states.astype(jnp.float32) / 255
        for channels in (self.width * count for count in _CHANNELS):
            x = nn.max_pool(nn.Conv(channels, (3, 3), kernel_init=_XAVIER)(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                inner = nn.Conv(channels, (3, 3))(nn.relu(x))
                x += nn.Conv(channels, (3, 3))(nn.relu(inner))
        x = nn.relu(x).reshape(len(x), -1)
        return nn.relu(nn.Dense(self.hidden_size, kernel_init=_XAVIER)(x)) if self.hidden_size else x
