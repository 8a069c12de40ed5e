"""Dabney et al. 2018, "Implicit Quantile Networks for Distributional Reinforcement Learning"."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from batch_rl.agents.interfaces import LossInputs, NetworkOutput, select
from batch_rl.agents.networks import Network
from batch_rl.agents.parts import HeadSize, Positive, Width, bindable


@bindable
class IQNNetwork(Network):
    """Predicts quantiles of the return, at levels that are drawn afresh for each state.

    Each of its three outputs has draws of its own, and only those that are used get computed. `heads` has the quantiles
    that are trained, and `q_values` is a mean over others. `extras` has the `levels` of `heads`, (B, num_levels), and
    the `target_heads` that are bootstrapped from, (B, A, num_target_levels).
    """

    num_levels: HeadSize = 64
    num_target_levels: HeadSize = 64
    num_acting_levels: HeadSize = 32
    embedding_size: HeadSize = 64  # The cosines that describe a level.
    hidden_size: Width = 512

    def nature_torso(self, build: Callable[..., nn.Module]) -> nn.Module:
        return super().nature_torso(functools.partial(build, dense=False))

    def head(self, features: jax.Array) -> NetworkOutput:
        embed, hidden, last = map(self.dense, (features.shape[1], self.hidden_size, self.num_actions))

        def quantiles(count: int) -> tuple[jax.Array, jax.Array]:
            levels = jax.random.uniform(self.make_rng("noise"), (len(features), count))
            cosines = jnp.cos(jnp.pi * jnp.arange(1, self.embedding_size + 1) * levels[..., None])
            values = last(nn.relu(hidden(features[:, None] * nn.relu(embed(cosines)))))
            return values.swapaxes(1, 2), levels

        heads, levels = quantiles(self.num_levels)
        extras = {"levels": levels, "target_heads": quantiles(self.num_target_levels)[0]}
        return NetworkOutput(quantiles(self.num_acting_levels)[0].mean(axis=-1), heads, extras=extras)


@bindable
def iqn_loss(inputs: LossInputs, kappa: Positive = 1.0) -> jax.Array:
    """Returns the quantile Huber loss, (B,), summed over the predicted quantiles and averaged over the target's.

    It needs `IQNNetwork`.

    Args:
        kappa: the error at which the Huber loss turns from squared to linear.
    """
    inputs.check_shapes({"online.heads": "BAK"})
    best = inputs.next_chooser.preferences.argmax(axis=1)
    next_quantiles = select(inputs.next_target.extras["target_heads"], best)
    targets = inputs.reward[:, None] + inputs.discount[:, None] * next_quantiles
    errors = targets[:, None, :] - select(inputs.online.heads, inputs.action)[:, :, None]
    weights = jnp.abs(inputs.online.extras["levels"][:, :, None] - (errors < 0))
    return (weights * optax.huber_loss(errors, delta=kappa) / kappa).sum(axis=1).mean(axis=1)
