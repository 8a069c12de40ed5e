"""A small duelling quantile head, and advantage learning on its quantiles. Together they learn in few steps."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from batch_rl.agents.interfaces import LossInputs, NetworkOutput, select
from batch_rl.agents.losses import quantile_loss
from batch_rl.agents.networks import Network
from batch_rl.agents.parts import Atoms, Share, bindable


@bindable
class DuelingQuantileNetwork(Network):
    """Gives each action `num_atoms` quantiles of its return, as a state's quantiles plus centred advantages.

    `heads` is (B, A, num_atoms), as in `QuantileNetwork`, and `q_values` is their mean.
    """

    num_atoms: Atoms = 8

    dqn_init: ClassVar[bool] = True

    def head(self, features: jax.Array) -> NetworkOutput:
        advantages, values = self.per_action(features, self.num_atoms), self.dense(self.num_atoms)(features)
        quantiles = values[:, None] + advantages - advantages.mean(axis=1, keepdims=True)
        return NetworkOutput(q_values=quantiles.mean(axis=-1), heads=quantiles)


@bindable
def quantile_advantage_loss(inputs: LossInputs, gap_weight: Share = 0.8) -> jax.Array:
    """Returns `quantile_loss`, (B,), with every target quantile lowered as `advantage_loss` lowers its target.

    Args:
        gap_weight: the share of the action's gap to the best one that is subtracted. The gap is capped at 1.
    """
    inputs.check_shapes({"online.q_values": "BA"})
    q_values = jax.lax.stop_gradient(inputs.online.q_values)
    gap = jnp.minimum(q_values.max(axis=1) - select(q_values, inputs.action), 1)
    return quantile_loss(inputs._replace(reward=inputs.reward - gap_weight * gap))
