"""A torso for tests in which the torso is not the point. It sees every pixel, and is quick to compile and to train."""

import flax.linen as nn
import gin


@gin.configurable
class Strided(nn.Module):
    """Its features are not flat: (B, 2, 2, channels) on 24 x 24 frames."""

    channels: int = 1

    @nn.compact
    def __call__(self, states):
        return nn.tanh(nn.Conv(self.channels, (12, 12), 12)(states / 255))


STRIDED = ("Agent.torso=@Strided", "Strided.channels=3")
