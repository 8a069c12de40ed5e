"""A torso and a head per kind of agent. Networks take whole batches of (B, *frame, stack_size) states."""

import math
from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from batch_rl.agents._interfaces import NetworkOutput
from batch_rl.kernels import NatureTorso

_XAVIER = nn.initializers.xavier_uniform()
_FAN_IN = nn.initializers.variance_scaling(1 / math.sqrt(3), "fan_in", "uniform")


class _Network(nn.Module):
    num_actions: int
    hidden_sizes: Sequence[int] = (128, 128)  # Of the MLP that replaces the convolutions on other inputs.

    dqn_init: ClassVar[bool] = False

    def dense(self, width: int) -> nn.Dense:
        return nn.Dense(width, kernel_init=_XAVIER if self.dqn_init else _FAN_IN)

    def features(self, states: jax.Array) -> jax.Array:
        pixels = states.dtype == jnp.uint8
        if pixels and states.ndim == 4:
            return NatureTorso(kernel_init=_XAVIER if self.dqn_init else _FAN_IN)(states)
        x = states.reshape(len(states), -1).astype(jnp.float32) / (255 if pixels else 1)
        for width in self.hidden_sizes:
            x = nn.relu(self.dense(width)(x))
        return x

    def heads(self, states: jax.Array, count: int) -> jax.Array:
        features = self.features(states)
        return self.dense(self.num_actions * count)(features).reshape(-1, self.num_actions, count)


class DQNNetwork(_Network):
    """One value per action."""

    dqn_init: ClassVar[bool] = True

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        return NetworkOutput(q_values=self.heads(states, 1)[..., 0])


class MultiHeadNetwork(_Network):
    """An ensemble of values on one torso. It acts on their mean."""

    num_heads: int = 200

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        heads = self.heads(states, self.num_heads)
        return NetworkOutput(q_values=heads.mean(axis=-1), heads=heads)


class QuantileNetwork(_Network):
    """Quantiles of the return, at (i + 0.5) / num_atoms."""

    num_atoms: int = 200

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        quantiles = self.heads(states, self.num_atoms)
        return NetworkOutput(q_values=quantiles.mean(axis=-1), heads=quantiles)


class CategoricalNetwork(_Network):
    """Logits over returns spaced evenly on [-vmax, vmax]; `extras` holds those returns."""

    num_atoms: int = 51
    vmax: float = 10.0

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        logits = self.heads(states, self.num_atoms)
        support = jnp.linspace(-self.vmax, self.vmax, self.num_atoms)
        return NetworkOutput(q_values=nn.softmax(logits) @ support, heads=logits, extras=support)


class BCQNetwork(_Network):
    """Values and a model of the data's policy. It acts only as that policy plausibly would."""

    threshold: float = 0.3  # An action is allowed if its probability exceeds this share of the largest.

    dqn_init: ClassVar[bool] = True

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        q_values, logits = jnp.unstack(self.heads(states, 2), axis=-1)
        return NetworkOutput(q_values, logits=logits, scores=constrain(q_values, logits, self.threshold))


def constrain(q_values: jax.Array, logits: jax.Array, threshold: float) -> jax.Array:
    """The values of the actions that BCQ allows, and minus infinity for the others."""
    ratio = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    return jnp.where((ratio > threshold) | (ratio == 1), q_values, -jnp.inf)


class BCNetwork(_Network):
    """Only a model of the data's policy. It takes the likeliest action."""

    dqn_init: ClassVar[bool] = True

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        logits = self.heads(states, 1)[..., 0]
        return NetworkOutput(logits=logits, scores=logits)
