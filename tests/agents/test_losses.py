"""Each loss on a case worked by hand: one transition, two actions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from batch_rl import UserError
from batch_rl.agents import (
    DuelingQuantileNetwork,
    LossInputs,
    NetworkOutput,
    categorical_cql_loss,
    dr3_loss,
    losses,
    munchausen_loss,
    quantile_advantage_loss,
)
from batch_rl.agents.exploration import draw_actions, draw_epsilon_greedy, epsilon_greedy, linear_epsilon
from batch_rl.agents.networks import constrain


def output(q_values=None, heads=None, **more):
    if heads is not None:
        heads = jnp.array([heads], float)
    q_values = heads.mean(axis=-1) if q_values is None else jnp.array([q_values], float)
    return NetworkOutput(q_values, heads, **more)


def inputs(online, target, *, chooser=None, reward=1.0, discount=0.5):
    chooser = chooser or target
    transition = jnp.array([0]), jnp.array([reward]), jnp.array([discount])
    unread = dict.fromkeys(("state", "next_state", "target", "apply", "apply_target"))
    return LossInputs(online, target, chooser, chooser, *transition, jax.random.key(0), **unread)


def test_dqn():
    case = inputs(output([0.5, 9]), output([2, 4]))  # Target 1 + 0.5 * 4 = 3, error 2.5.
    assert losses.dqn_loss(case).item() == 2.0
    assert losses.dqn_loss(case, "mse").item() == 6.25
    assert losses.dqn_loss(case._replace(discount=jnp.zeros(1))).item() == 0.125
    assert (
        losses.dqn_loss(case._replace(next_chooser=output([7, 0])), "mse").item() == 2.25
    )  # Double Q: 1 + 0.5 * 2.


def test_pqn_halves_the_squared_error_to_the_return():
    assert losses.pqn_loss(inputs(output([0.5, 9]), output([2, 4]), reward=3.5, discount=0.0)).item() == 4.5


@pytest.mark.parametrize(("other", "target"), [(0.25, 3), (1, 2.75), (9, 2.5)])
def test_advantage_learning_lowers_the_target_by_half_the_gap_of_at_most_one(other, target):
    def loss(q_values):
        return losses.advantage_loss(inputs(NetworkOutput(q_values), output([2, 4])))[0]

    value, gradient = jax.value_and_grad(loss)(jnp.array([[0.5, other]]))
    assert value == (target - 0.5) ** 2
    assert gradient.tolist() == [[2 * (0.5 - target), 0]]


@pytest.mark.parametrize(("other", "target"), [(0.25, 3), (1, 2.6), (9, 2.2)])
def test_quantile_advantage_learning_lowers_each_target_quantile(other, target):
    """The one quantile is the median, so its loss is half of Huber's."""

    def loss(heads):
        online = NetworkOutput(heads.mean(axis=-1), heads)
        return quantile_advantage_loss(inputs(online, output(heads=[[2], [4]])))[0]

    value, gradient = jax.value_and_grad(loss)(jnp.array([[[0.5], [other]]]))
    assert value == pytest.approx((target - 0.5 - 0.5) / 2)
    assert gradient.tolist() == [[[-0.5], [0]]]


def test_duelling_quantiles_are_the_states_plus_centred_advantages():
    network = DuelingQuantileNetwork(num_actions=2, hidden_sizes=(), num_atoms=2)
    biases = {"Dense_0": [1.0, 2, 3, 6], "Dense_1": [10.0, 20]}
    params = {
        name: {"kernel": jnp.zeros((1, len(bias))), "bias": jnp.array(bias)} for name, bias in biases.items()
    }
    found = network.apply({"params": params}, jnp.zeros((1, 1, 1)))
    assert (found.heads.tolist(), found.q_values.tolist()) == ([[[9, 18], [11, 22]]], [[13.5, 16.5]])


def test_munchausen():
    """At temperature 1, values of log 1 and log 3 give the policy (1/4, 3/4) and the soft value log 4."""
    soft = output([0, math.log(3)])
    case = inputs(output([0.5, 9]), soft)._replace(target=soft)
    for clip, bonus in ((2, 0.9 * math.log(1 / 4)), (1, -0.9)):
        loss, logged = munchausen_loss(case, temperature=1, bonus_clip=clip)
        assert logged["bonus"].item() == pytest.approx(bonus)
        assert loss.item() == pytest.approx((1 + bonus + 0.5 * math.log(4) - 0.5) ** 2 / 2, rel=1e-4)
    # At the default of 0.03 this policy is greedy. The bonus is 0.9 x -0.5, and the target 1 - 0.45 + 0.5 x 4.
    case = inputs(None, output([2, 4]))._replace(target=output([1, 1.5]))
    value, gradient = jax.value_and_grad(
        lambda q: munchausen_loss(case._replace(online=NetworkOutput(q)))[0][0]
    )(jnp.array([[2.05, 9]]))
    np.testing.assert_allclose([value, *gradient[0]], [0.125, -0.5, 0], rtol=1e-4)


def test_dr3_adds_the_product_of_features_with_a_gradient_through_both():
    def loss(here, there):
        case = inputs(output([0.5, 9], features=here), output([2, 4]))
        return dr3_loss(case._replace(next_state=there, apply=lambda states: NetworkOutput(features=states)))[
            0
        ][0]

    value, gradients = jax.value_and_grad(loss, (0, 1))(jnp.array([[1.0, 2]]), jnp.array([[3.0, 4]]))
    assert value == pytest.approx(2 + 0.1 * 11)
    np.testing.assert_allclose(gradients, [[[0.3, 0.4]], [[0.1, 0.2]]], rtol=1e-6)


def test_the_offline_rainbow_weighs_c51s_loss_and_cqls_penalty():
    even = output([0, 0], [[0, 0], [0, 0]], extras=jnp.array([-1.0, 1]))  # Both terms are log 2.
    loss, _ = categorical_cql_loss(inputs(even, even), td_weight=2, minq_weight=0.5)
    assert loss.item() == pytest.approx(2.5 * math.log(2))


def test_ensemble():
    # Head 0's target is 1 + 0.5 * 4 = 3 and head 1's is 1 + 0.5 * 2 = 2: errors 3 and 0.5.
    case = inputs(output(heads=[[0, 1.5], [9, 9]]), output(heads=[[4, 0], [0, 2]]))
    assert losses.multi_head_loss(case).item() == (2.5 + 0.125) / 2


def test_rem_mixes_and_then_maximises(monkeypatch):
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: jnp.array([[0.1], [0.3]]))
    # Weights 1/4 and 3/4. Mixed next values 1 and 1.5, so the target is 1.75; the mixed value is 1.125.
    case = inputs(output(heads=[[0, 1.5], [9, 9]]), output(heads=[[4, 0], [0, 2]]))
    assert losses.multi_head_loss(case, "STOCHASTIC").item() == pytest.approx(0.625**2 / 2)


# Levels 1/4 and 3/4. Targets 2 and 4. Quantile 0 has errors 2 and 4: (1.5 + 3.5) / 2 / 4.
# Quantile 2.5 has errors -0.5 and 1.5: (0.125 / 4 + 1 * 3 / 4) / 2.
QUANTILE_LOSS = 0.625 + 0.390625


def quantile_case():
    return inputs(output(heads=[[0, 2.5], [1.25, 1.25]]), output(heads=[[0, 1], [2, 6]]))


def test_quantile():
    assert losses.quantile_loss(quantile_case()).item() == QUANTILE_LOSS


@pytest.mark.parametrize("total", [losses._sum_in_turn, losses._sum_at_once])
def test_the_cpu_and_accelerator_sums_over_target_quantiles(total):
    # Levels 1/4 and 3/4. The errors are (0.5, 3, -1) for the first quantile, and (-1.5, 1, -3) for the second.
    losses, slopes = total(jnp.array([[0.0, 2]]), jnp.array([[0.5, 3, -1]]), 1.0)
    assert losses.tolist() == [[(0.125 + 2.5) / 4 + 0.5 * 3 / 4, (1 + 2.5) / 4 + 0.5 * 3 / 4]]
    assert slopes.tolist() == [[(0.5 + 1) / 4 - 3 / 4, -2 / 4 + 3 / 4]]


def test_only_the_cpu_loops_over_target_quantiles():
    traced = jax.jit(losses.quantile_loss).trace(inputs(*[output(heads=np.ones((2, 200)))] * 2))
    loops = {p: "while" in traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda")}
    assert loops == {"cpu": True, "cuda": False}


def test_cql():
    loss, logged = losses.cql_loss(quantile_case(), minq_weight=4)  # Both actions are worth 1.25.
    assert loss.item() == pytest.approx(QUANTILE_LOSS + 4 * math.log(2))
    assert logged["cql_penalty"].item() == pytest.approx(math.log(2))


def test_c51():
    # Atoms -1, 0, 1 with masses 1/2, 1/4, 1/4 move to 0.25, 0.75, 1 (clipped from 1.25).
    # So atom 0 gets 3/8 + 1/16, and atom 1 gets 1/8 + 3/16 + 1/4.
    support = jnp.array([-1.0, 0, 1])
    online = output([0, 0], np.log([[0.25, 0.25, 0.5], [0.3, 0.3, 0.4]]), extras=support)
    target = output([0, 1], np.log([[0.1, 0.1, 0.8], [0.5, 0.25, 0.25]]), extras=support)
    expected = 7 / 16 * math.log(4) + 9 / 16 * math.log(2)
    assert losses.categorical_loss(inputs(online, target, reward=0.75)).item() == pytest.approx(expected)


def test_bcq():
    next_values, next_logits = jnp.array([[1.0, 5]]), jnp.log(jnp.array([[0.8, 0.2]]))
    assert constrain(next_values, next_logits, 0.2).tolist() == [[1, 5]]
    next_online = NetworkOutput(next_values, scores=constrain(next_values, next_logits, 0.3))
    # Only action 0 is allowed, so the target is 1 + 0.5 * 2 and the error 1.5.
    case = inputs(output([0.5, 9], logits=jnp.array([[2.0, 2]])), output([2, 4]))._replace(
        next_online=next_online
    )
    assert losses.bcq_loss(case)[0].item() == pytest.approx(1 + math.log(2) + 0.01 * 4)


def test_bc():
    loss, logged = losses.bc_loss(
        inputs(NetworkOutput(logits=jnp.log(jnp.array([[1.0, 3]]))), NetworkOutput())
    )
    assert (loss.item(), logged["accuracy"].item()) == (pytest.approx(math.log(4)), False)


@pytest.mark.parametrize(
    ("loss", "changes", "message"),
    [
        (losses.dqn_loss, {"reward": jnp.ones((1, 1))}, r"reward of shape \(B\).* the shape \(1, 1\)"),
        (losses.dqn_loss, {"next_target": output([1, 2, 3])}, r"next_target.q_values .* A = 2, .* \(1, 3\)"),
        (losses.quantile_loss, {"online": output([0, 0], [1, 2])}, r"online.heads of shape \(B, A, K\)"),
        (losses.multi_head_loss, {"next_target": output(heads=[[1], [2]])}, "next_target.heads .* K = 2"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(loss, changes, message):
    with pytest.raises(UserError, match=message):
        loss(quantile_case()._replace(**changes))


def test_a_plain_number_may_stand_for_every_discount():
    assert losses.dqn_loss(inputs(output([0.5, 9]), output([2, 4]))._replace(discount=0.5)).item() == 2.0


def test_exploration():
    schedule = [linear_epsilon(step, 20_000, 250_000, 0.01) for step in (0, 20_000, 145_000, 270_000, 10**7)]
    assert schedule == pytest.approx([1, 1, 0.505, 0.01, 0.01])
    probabilities = epsilon_greedy(np.array([[0, 3, 1, 2]] * 3), 0.2)
    assert probabilities[0] == pytest.approx([0.05, 0.85, 0.05, 0.05])
    actions, chances = draw_actions(probabilities, [0.04, 0.5, 0.96])
    assert (actions, chances) == ([0, 1, 3], pytest.approx([0.05, 0.85, 0.05]))
    assert draw_actions(np.array([[0.0, 1, 0]] * 2), [0, 1 - 2**-53])[0] == [1, 1]


@pytest.mark.parametrize("epsilon", [0.0, 0.001, 0.37, 1.0])
def test_the_short_way_to_an_epsilon_greedy_action_draws_the_same(epsilon):
    rng = np.random.default_rng(0)
    values, uniform = rng.integers(4, size=(500, 7)), [0.0, 1 - 2**-53, *rng.random(498)]
    assert draw_epsilon_greedy(values, epsilon, uniform) == draw_actions(
        epsilon_greedy(values, epsilon), uniform
    )
