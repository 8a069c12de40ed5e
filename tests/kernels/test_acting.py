"""Acting with a memo, against acting without one."""

import jax
import numpy as np
import pytest

from batch_rl import custom_environment
from batch_rl.agents.compute import Compute
from batch_rl.agents.policy import Memo, Policy
from batch_rl.config.load import load_config

pytestmark = pytest.mark.usefixtures("each_instruction_set")


@pytest.fixture(
    scope="module",
    params=[("dqn", 1, 84, 84), ("dqn", 5, 21, 70), ("pqn", 3, 39, 50), ("expert", 2, 36, 36)],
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
        assert memo.data is not None
        np.testing.assert_array_equal(found, policy.preferences(weights, frames, 1, Memo()))
        np.testing.assert_allclose(found, xla.preferences(weights, frames), atol=1e-5)


def test_a_memo_follows_the_number_of_states(case):
    policy, xla, (weights, _), shape = case
    memo, frames = Memo(), np.random.default_rng(0).integers(256, size=(2, *shape[1:]), dtype=np.uint8)
    for states in (frames, frames[1:], frames):
        found = policy.preferences(weights, states, None, memo)
        np.testing.assert_allclose(found, xla.preferences(weights, states), atol=1e-5)
