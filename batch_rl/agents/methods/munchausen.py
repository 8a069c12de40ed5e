"""Vieillard, Pietquin and Geist 2020, "Munchausen Reinforcement Learning"."""

import jax
import jax.numpy as jnp
import optax

from batch_rl.agents.interfaces import Logged, LossInputs, select
from batch_rl.agents.parts import Positive, bindable


@bindable
def munchausen_loss(
    inputs: LossInputs, temperature: Positive = 0.03, bonus_weight: float = 0.9, bonus_clip: float = 1.0
) -> Logged:
    """Returns the loss of soft Q-learning with a bonus added to the reward, (B,), and the metric "bonus".

    The bonus is the logged action's scaled log-probability, under a softmax over the target network's values.
    `Agent.double_q` has no effect on it, and with n-step returns only the first step gets a bonus.

    Args:
        temperature: the softmax's temperature, which the paper calls tau.
        bonus_weight: the weight of the bonus, which the paper calls alpha.
        bonus_clip: the bonus lies between -bonus_weight * bonus_clip and 0.
    """
    inputs.check_shapes({"online.q_values": "BA", "target.q_values": "BA", "next_target.q_values": "BA"})
    log_policy = jax.nn.log_softmax(inputs.target.q_values / temperature)
    bonus = bonus_weight * jnp.clip(temperature * select(log_policy, inputs.action), -bonus_clip, 0)
    # The policy's mean of Q - temperature * log(policy) is this soft maximum.
    next_value = temperature * jax.nn.logsumexp(inputs.next_target.q_values / temperature, axis=1)
    target = inputs.reward + bonus + inputs.discount * next_value
    return optax.huber_loss(target - select(inputs.online.q_values, inputs.action)), {"bonus": bonus}
