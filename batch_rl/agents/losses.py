"""The shipped losses. Each is a pure function from `LossInputs` to the loss of each example, (B,).

B is the batch size. A loss that returns a pair also gives a dict of arrays, whose means the run logs. Arguments
other than `inputs` are gin bindings:

    Agent.loss = @cql_loss
    cql_loss.minq_weight = 4.0
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from batch_rl.agents.interfaces import Logged, LossInputs, select
from batch_rl.agents.parts import Positive, Share, bindable
from batch_rl.errors import UserError

Pair = tuple[jax.Array, jax.Array]


def td_error(inputs: LossInputs) -> jax.Array:
    """Returns the temporal-difference error, reward + discount * Q_target(s', a') - Q(s, a), as (B,).

    The next action a' is the greedy one of `inputs.next_chooser`, so this follows `Agent.double_q`.
    """
    inputs.check_shapes({"online.q_values": "BA", "next_target.q_values": "BA"})
    next_value = select(inputs.next_target.q_values, inputs.next_chooser.preferences.argmax(axis=1))
    return inputs.reward + inputs.discount * next_value - select(inputs.online.q_values, inputs.action)


@bindable
def dqn_loss(inputs: LossInputs, loss_type: Literal["huber", "mse"] = "huber") -> jax.Array:
    """Returns DQN's loss on the TD error, (B,). It works with any network that gives `q_values`.

    From Mnih et al. 2015, "Human-level control through deep reinforcement learning".

    Args:
        loss_type: "huber" is the Huber loss with a threshold of 1. "mse" is the squared error, not halved.
    """
    error = td_error(inputs)
    return optax.huber_loss(error) if loss_type == "huber" else jnp.square(error)


@bindable
def advantage_loss(inputs: LossInputs, gap_weight: Share = 0.5) -> jax.Array:
    """Returns the squared error of advantage learning, (B,). It works with any network that gives `q_values`.

    From Bellemare et al. 2016, "Increasing the Action Gap: New Operators for Reinforcement Learning". An
    action's target is lowered by a share of its gap to the best action, so that small errors change the policy
    less. Here the gap is capped at 1, and comes from the online network, which saves a pass through the target
    network.

    Args:
        gap_weight: the share of the gap that is subtracted from the target.
    """
    error, q_values = td_error(inputs), jax.lax.stop_gradient(inputs.online.q_values)
    gap = jnp.minimum(q_values.max(axis=1) - select(q_values, inputs.action), 1)
    return jnp.square(error - gap_weight * gap)


@bindable
def pqn_loss(inputs: LossInputs) -> jax.Array:
    """Returns half the squared TD error, (B,). It works with any network that gives `q_values`.

    From Gallici et al. 2024, "Simplifying Deep Temporal Difference Learning". With `Agent.replay_scheme =
    'rollout'`, a batch's reward is the whole Q(lambda) return and its discount is 0, so this regresses Q(s, a)
    on that return.
    """
    return jnp.square(td_error(inputs)) / 2


@bindable
def multi_head_loss(
    inputs: LossInputs, transform_strategy: Literal["IDENTITY", "STOCHASTIC"] = "IDENTITY"
) -> jax.Array:
    """Returns the Huber TD loss of an ensemble or of REM, (B,). It needs the `heads` of `MultiHeadNetwork`.

    From Agarwal et al. 2020, "An Optimistic Perspective on Offline Reinforcement Learning".

    Args:
        transform_strategy: "IDENTITY" is the ensemble, in which each head has its own target and the heads'
            losses are averaged. "STOCHASTIC" is REM, which trains one random convex mixture of the heads per
            batch.
    """
    inputs.check_shapes({"online.heads": "BAK", "next_target.heads": "BAK", "next_chooser.heads": "BAK"})
    heads = [inputs.online.heads, inputs.next_target.heads, inputs.next_chooser.heads]
    if transform_strategy == "STOCHASTIC":
        weights = jax.random.uniform(inputs.key, (heads[0].shape[-1], 1))
        heads = [values @ (weights / weights.sum()) for values in heads]
    online, target, chooser = heads
    next_value = jnp.sum(target * jax.nn.one_hot(chooser.argmax(axis=1), target.shape[1], axis=1), axis=1)
    targets = inputs.reward[:, None] + inputs.discount[:, None] * next_value
    return optax.huber_loss(targets - select(online, inputs.action)).mean(axis=-1)


@bindable
def quantile_loss(inputs: LossInputs, kappa: Positive = 1.0) -> jax.Array:
    """Returns QR-DQN's quantile Huber loss, (B,). It needs the `heads` of `QuantileNetwork`.

    From Dabney et al. 2018, "Distributional Reinforcement Learning with Quantile Regression". The loss is
    summed over the predicted quantiles, and averaged over the target quantiles.

    Args:
        kappa: the error at which the Huber loss turns from quadratic to linear.
    """
    if isinstance(inputs.online.extras, dict) and "target_heads" in inputs.online.extras:
        raise UserError(
            "quantile_loss and cql_loss need quantiles at fixed levels, and IQNNetwork draws its own. Use iqn_loss, "
            "and for CQL add cql_penalty to it."
        )
    inputs.check_shapes({"online.heads": "BAK", "next_target.heads": "BAL"})
    next_quantiles = select(inputs.next_target.heads, inputs.next_chooser.preferences.argmax(axis=1))
    targets = inputs.reward[:, None] + inputs.discount[:, None] * next_quantiles
    return _quantile_huber(select(inputs.online.heads, inputs.action), targets, kappa)


def _against_target(predicted: jax.Array, target: jax.Array, kappa: float) -> Pair:
    """Compares K predicted quantiles (B, K) with one target quantile (B,).

    Returns the loss and its derivative with respect to the error, each (B, K).
    """
    errors = target[:, None] - predicted
    levels = (jnp.arange(predicted.shape[1]) + 0.5) / predicted.shape[1]
    clipped = jnp.clip(errors, -kappa, kappa)
    slope = jnp.where(errors < 0, 1 - levels, levels) * clipped
    return slope * (errors - clipped / 2), slope


def _sum_at_once(predicted: jax.Array, targets: jax.Array, kappa: float) -> Pair:
    losses, slopes = jax.vmap(lambda target: _against_target(predicted, target, kappa))(targets.T)
    return losses.sum(axis=0), slopes.sum(axis=0)


def _sum_in_turn(predicted: jax.Array, targets: jax.Array, kappa: float) -> Pair:
    """Sums over the targets in a loop. On a CPU, `_sum_at_once` would first write every pair to memory."""

    def add(sums: Pair, target: jax.Array) -> tuple[Pair, None]:
        loss, slope = _against_target(predicted, target, kappa)
        return (sums[0] + loss, sums[1] + slope), None

    zeros = jnp.zeros(predicted.shape, jnp.result_type(predicted, targets))
    return jax.lax.scan(add, (zeros, zeros), targets.T, unroll=4)[0]


def _loss_and_slope(predicted: jax.Array, targets: jax.Array, kappa: float) -> Pair:
    losses, slopes = jax.lax.platform_dependent(
        cpu=lambda: _sum_in_turn(predicted, targets, kappa),
        default=lambda: _sum_at_once(predicted, targets, kappa),
    )
    return losses.sum(axis=1) / targets.shape[1], slopes / targets.shape[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _quantile_huber(predicted: jax.Array, targets: jax.Array, kappa: float) -> jax.Array:
    return _loss_and_slope(predicted, targets, kappa)[0]


@_quantile_huber.defjvp
def _quantile_huber_jvp(kappa: float, primals: Pair, tangents: Pair) -> Pair:
    # Written out, because automatic differentiation keeps several arrays of all 200 x 200 pairs.
    loss, slope = _loss_and_slope(*primals, kappa)
    return loss, -(slope * tangents[0]).sum(axis=1)


@bindable
def categorical_loss(inputs: LossInputs) -> jax.Array:
    """Returns C51's loss, (B,): the cross-entropy between the projected target distribution and the prediction.

    From Bellemare et al. 2017, "A Distributional Perspective on Reinforcement Learning". It needs logits (B, A,
    atoms) in `heads` and the atoms' returns in `extras`, as `CategoricalNetwork` and `FullRainbowNetwork` give
    them.
    """
    inputs.check_shapes({"online.heads": "BAK", "next_target.heads": "BAK", "online.extras": "K"})
    support = inputs.online.extras
    masses = jax.nn.softmax(select(inputs.next_target.heads, inputs.next_chooser.preferences.argmax(axis=1)))
    moved = jnp.clip(inputs.reward[:, None] + inputs.discount[:, None] * support, support[0], support[-1])
    # Each moved atom shares its mass between its two neighbours on the support.
    shares = jnp.maximum(0, 1 - jnp.abs(moved[:, :, None] - support) / (support[1] - support[0]))
    projected = jnp.sum(masses[:, :, None] * shares, axis=1)
    return optax.softmax_cross_entropy(select(inputs.online.heads, inputs.action), projected)


@bindable
def cql_loss(inputs: LossInputs, minq_weight: float = 1.0) -> Logged:
    """Returns `quantile_loss` plus CQL's penalty, (B,), and the metric "cql_penalty". It needs `QuantileNetwork`.

    From Kumar et al. 2020, "Conservative Q-Learning for Offline Reinforcement Learning".

    Args:
        minq_weight: the weight of the penalty, which the paper calls alpha.
    """
    penalty = cql_penalty(inputs)
    return quantile_loss(inputs) + minq_weight * penalty, {"cql_penalty": penalty}


def cql_penalty(inputs: LossInputs) -> jax.Array:
    """Returns logsumexp Q(s, .) - Q(s, a), as (B,). It is small where the logged action has the largest value.

    Add it to any loss to make that loss conservative, as in `dqn_loss(inputs) + 0.1 * cql_penalty(inputs)`.
    """
    inputs.check_shapes({"online.q_values": "BA"})
    return _cross_entropy(inputs.online.q_values, inputs.action)


@bindable
def bcq_loss(inputs: LossInputs, logit_penalty: float = 0.01) -> Logged:
    """Returns discrete BCQ's loss, (B,), and the metric "accuracy" of `bc_loss`. It needs `BCQNetwork`.

    From Fujimoto et al. 2019, "Benchmarking Batch Deep Reinforcement Learning Algorithms". The loss is the sum
    of a Huber TD loss, `bc_loss` and a penalty on the logits. Whatever `Agent.double_q` says, the online
    network chooses the next action, from among those that it allows.

    Args:
        logit_penalty: the weight of the mean squared logit.
    """
    imitation, logged = bc_loss(inputs)
    values = dqn_loss(inputs._replace(next_chooser=inputs.next_online), "huber")
    return values + imitation + logit_penalty * jnp.square(inputs.online.logits).mean(axis=1), logged


@bindable
def bc_loss(inputs: LossInputs) -> Logged:
    """Returns behaviour cloning's loss, (B,), which is the cross-entropy of the logged action.

    It needs the `logits` of `BCNetwork` or `BCQNetwork`. It also returns the metric "accuracy", which says
    whether the likeliest action is the logged one.
    """
    inputs.check_shapes({"online.logits": "BA"})
    logits = inputs.online.logits
    return _cross_entropy(logits, inputs.action), {"accuracy": logits.argmax(axis=1) == inputs.action}


def _cross_entropy(logits: jax.Array, action: jax.Array) -> jax.Array:
    return -select(jax.nn.log_softmax(logits), action)
