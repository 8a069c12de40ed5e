"""Hessel et al. 2018, "Rainbow: Combining Improvements in Deep Reinforcement Learning", as Dopamine has it.

The loss is C51's. Double Q, n-step returns and prioritised replay are settings of `Agent`.
"""

import functools
from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from batch_rl.agents.interfaces import Logged, LossInputs, NetworkOutput
from batch_rl.agents.losses import categorical_loss, cql_penalty
from batch_rl.agents.networks import Network
from batch_rl.agents.parts import Atoms, Positive, Width, bindable


class NoisyDense(nn.Module):
    """A linear layer with factorised noise on its weights (Fortunato et al. 2018). A batch shares one draw."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        scale = x.shape[-1] ** -0.5

        def means(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return jax.random.uniform(key, shape, minval=-scale, maxval=scale)

        def noise(size: int) -> jax.Array:
            draws = jax.random.normal(self.make_rng("noise"), (size,))
            return jnp.sign(draws) * jnp.sqrt(jnp.abs(draws))

        spreads, shape = nn.initializers.constant(0.1 * scale), (x.shape[-1], self.width)
        y = x @ self.param("kernel_mu", means, shape) + self.param("bias_mu", means, shape[1:])
        kernel, bias = (
            self.param("kernel_sigma", spreads, shape),
            self.param("bias_sigma", spreads, shape[1:]),
        )
        # A weight's noise is its input's times its output's, so the noisy kernel need never be formed.
        return y + ((x * noise(shape[0])) @ kernel + bias) * noise(shape[1]) if training else y


@bindable
class FullRainbowNetwork(Network):
    """Predicts C51's logits, (B, A, num_atoms), with duelling heads and noisy layers. Evaluation has no noise."""

    num_atoms: Atoms = 51
    vmax: Positive = 10.0
    noisy: bool = True
    dueling: bool = True
    hidden_size: Width = 512  # Of the noisy layer that takes the place of the torso's dense one.

    dqn_init: ClassVar[bool] = True

    def nature_torso(self, build: Callable[..., nn.Module]) -> nn.Module:
        return super().nature_torso(functools.partial(build, dense=not self.noisy))

    @nn.compact
    def __call__(self, states: jax.Array, training: bool = False) -> NetworkOutput:
        def layer(x: jax.Array, width: int) -> jax.Array:
            return NoisyDense(width)(x, training) if self.noisy else self.dense(width)(x)

        features = self.features(states, training)
        if self.noisy:
            features = nn.relu(layer(features, self.hidden_size))
        logits = layer(features, self.num_actions * self.num_atoms).reshape(len(states), self.num_actions, -1)
        if self.dueling:
            logits += layer(features, self.num_atoms)[:, None] - logits.mean(axis=1, keepdims=True)
        support = jnp.linspace(-self.vmax, self.vmax, self.num_atoms)
        return NetworkOutput(nn.softmax(logits) @ support, logits, extras=support, features=features)


@bindable
def categorical_cql_loss(inputs: LossInputs, td_weight: float = 1.0, minq_weight: float = 0.1) -> Logged:
    """Returns C51's loss plus CQL's penalty, (B,), and the metric "cql_penalty".

    This is the offline Rainbow of Dopamine's labs. It needs `CategoricalNetwork` or `FullRainbowNetwork`.

    Args:
        td_weight: the weight of C51's loss.
        minq_weight: the weight of the penalty.
    """
    penalty = cql_penalty(inputs)
    return td_weight * categorical_loss(inputs) + minq_weight * penalty, {"cql_penalty": penalty}
