"""Acting with a memo, against acting without one."""

from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import pytest

from batch_rl import custom_environment
from batch_rl.agents import NatureTorso
from batch_rl.agents.compute import Compute
from batch_rl.agents.policy import Memo, Policy
from batch_rl.agents.settings import Agent
from batch_rl.config.load import load_config

pytestmark = pytest.mark.usefixtures("each_instruction_set")


@pytest.fixture(
    scope="module",
    params=[
        ("dqn", 1, 84, 84),
        ("dqn", 5, 21, 70),
        ("quantile", 2, 21, 30),
        ("pqn", 3, 39, 50),
        ("expert", 2, 36, 36),
    ],
    ids=str,
)
def case(request):
    name, states, *shape = request.param
    spec = custom_environment("toy", shape, 6, stack_size=4)
    agent = load_config([f"configs/{name}.gin"]).agent
    policies = [Policy(agent, spec, Compute(path)) for path in ("sparse", "xla")]
    rng = np.random.default_rng(0)

    def random_like(leaf):
        return jax.device_put(rng.standard_normal(leaf.shape, np.float32) / 25)

    return (
        *policies,
        [jax.tree.map(random_like, policies[1].weight_shapes()) for _ in range(2)],
        (states, 4, *shape),
    )


def test_a_memo_gives_xlas_values_and_its_past_changes_no_bit(case):
    policy, xla, (weights, other), shape = case
    rng, memo, frames = np.random.default_rng(0), Memo(), np.full(shape, 87, np.uint8)
    for step in range(14):
        frames = frames.copy()
        changes = [0, 1, 1, 5, frames.size][step % 5]
        frames.flat[rng.integers(frames.size, size=changes)] = rng.integers(256, size=changes)
        if step % 6 == 5:
            weights, other = other, weights
        found = policy.preferences(weights, frames, None, memo)
        assert memo.direct or memo.data is not None
        np.testing.assert_array_equal(found, policy.preferences(weights, frames, 1, Memo()))
        np.testing.assert_allclose(found, xla.preferences(weights, frames), atol=1e-5)


def test_a_memo_follows_the_number_of_states(case):
    policy, xla, (weights, _), shape = case
    memo, frames = Memo(), np.random.default_rng(0).integers(256, size=(2, *shape[1:]), dtype=np.uint8)
    for states in (frames, frames[1:], frames):
        found = policy.preferences(weights, states, None, memo)
        np.testing.assert_allclose(found, xla.preferences(weights, states), atol=1e-5)


class Headed(nn.Module):
    head: Callable
    before: Callable = lambda states: states

    @nn.compact
    def __call__(self, states):
        return self.head(NatureTorso()(self.before(states)))


@pytest.mark.parametrize(
    ("head", "before", "is_direct"),
    [
        (lambda x: nn.Dense(6)(x), Headed.before, True),
        (lambda x: nn.Dense(6)(x), lambda states: states[:, ::-1], False),
        (lambda x: nn.Dense(6)(x[:, ::-1]), Headed.before, False),
        (lambda x: nn.Dense(6)(x)[:, ::-1], Headed.before, False),
        (lambda x: nn.Dense(6)(x) + 1, Headed.before, False),
        (lambda x: nn.Dense(6, use_bias=False)(x), Headed.before, False),
        (lambda x: nn.Dense(6)(nn.Dense(512)(x)), Headed.before, False),
    ],
)
def test_only_a_torso_with_one_linear_layer_acts_without_jax(head, before, is_direct):
    spec, rng = custom_environment("toy", (20, 20), 6, stack_size=4), np.random.default_rng(0)
    agent = Agent(network=lambda num_actions: Headed(head, before))
    policy, xla = (Policy(agent, spec, Compute(path)) for path in ("sparse", "xla"))
    weights = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 25, xla.weight_shapes())
    memo, frames = Memo(), rng.integers(256, size=(2, 4, 20, 20), dtype=np.uint8)
    np.testing.assert_allclose(
        policy.preferences(weights, frames, None, memo), xla.preferences(weights, frames), atol=1e-5
    )
    assert bool(memo.direct) == is_direct


def test_weights_that_an_update_has_taken_are_never_read():
    spec = custom_environment("toy", (20, 20), 6, stack_size=4)
    policy, memo = Policy(load_config(["configs/dqn.gin"]).agent, spec, Compute("sparse")), Memo()
    weights, frames = policy.model.init(jax.random.PRNGKey(0)), np.ones((1, 4, 20, 20), np.uint8)
    policy.preferences(weights, frames, None, memo)
    jax.tree.map(lambda leaf: leaf.delete(), weights)
    with pytest.raises(ValueError, match="replaced"):
        policy.preferences(weights, frames, None, memo)
