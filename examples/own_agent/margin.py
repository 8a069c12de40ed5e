import gin
import jax
import optax

from batch_rl.agents import LossInputs, dqn_loss, select


@gin.configurable
def margin_loss(inputs: LossInputs, margin: float = 0.5, weight: float = 1.0):
    """DQN's loss, plus a penalty until the logged action's value leads every other action's by `margin`."""
    q_values = inputs.online.q_values  # (batch, actions)
    others = 1 - jax.nn.one_hot(inputs.action, q_values.shape[1])
    penalty = (q_values + margin * others).max(axis=1) - select(q_values, inputs.action)
    agrees = q_values.argmax(axis=1) == inputs.action
    return dqn_loss(inputs) + weight * penalty, {"penalty": penalty, "agreement": agrees}


@gin.configurable
def nesterov_adam(rate: float = 3e-4, num_updates: int = 10_000):
    return optax.nadam(optax.cosine_decay_schedule(rate, num_updates), eps=1.5e-4)
