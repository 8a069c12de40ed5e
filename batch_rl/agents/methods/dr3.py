"""Kumar et al. 2022, "DR3: Value-Based Deep Reinforcement Learning Requires Explicit Regularization"."""

import jax.numpy as jnp

from batch_rl.agents.interfaces import Logged, LossInputs
from batch_rl.agents.losses import cql_penalty, dqn_loss


def dr3_loss(inputs: LossInputs, dr3_weight: float = 0.1, minq_weight: float = 0.0) -> Logged:
    """Huber DQN, plus the dot product of the features at the state and the next state. Both get a gradient.

    `minq_weight` adds CQL's penalty too.
    """
    next_features = inputs.apply(inputs.next_state).features
    # As in Dopamine's labs, its size counts. After a ReLU it is never negative anyway.
    product, penalty = jnp.abs((inputs.online.features * next_features).sum(axis=1)), cql_penalty(inputs)
    losses = dqn_loss(inputs) + dr3_weight * product + minq_weight * penalty
    return losses, {"feature_product": product, "cql_penalty": penalty}
