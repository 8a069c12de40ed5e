"""Kumar et al. 2022, "DR3: Value-Based Deep Reinforcement Learning Requires Explicit Regularization"."""

import jax.numpy as jnp

from batch_rl.agents.interfaces import Logged, LossInputs
from batch_rl.agents.losses import cql_penalty, dqn_loss
from batch_rl.agents.parts import bindable


@bindable
def dr3_loss(inputs: LossInputs, dr3_weight: float = 0.1, minq_weight: float = 0.0) -> Logged:
    """Returns Huber DQN's loss plus DR3's penalty, (B,), and the metrics "feature_product" and "cql_penalty".

    The penalty is the dot product of the features at the state and at the next state. Both get a gradient.

    Args:
        dr3_weight: the weight of that penalty.
        minq_weight: the weight of CQL's penalty, which can be added too.
    """
    inputs.check_shapes({"online.features": "BF"})
    next_features = inputs.apply(inputs.next_state).features
    # Dopamine's labs take the product's absolute value. After a ReLU it is never negative anyway.
    product, penalty = jnp.abs((inputs.online.features * next_features).sum(axis=1)), cql_penalty(inputs)
    losses = dqn_loss(inputs) + dr3_weight * product + minq_weight * penalty
    return losses, {"feature_product": product, "cql_penalty": penalty}
