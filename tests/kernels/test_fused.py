"""The kernels' fused gradient step against optax on plain XLA."""

import functools
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.torsos import NatureTorso
from batch_rl.kernels.calls import use_path
from batch_rl.kernels.fused import catch_up, descend, differentiate, find_site, no_idle_rows
from batch_rl.kernels.torso import Site

pytestmark = pytest.mark.usefixtures("library")

SHAPE = (6, 36, 20, 4)
SMALL_SHAPE = (3, 20, 12, 4)  # For hundreds of steps.
DENSE_KERNEL = "f32[960,512]"


def falling(updates: jax.Array) -> jax.Array:
    return 1e-4 / (updates + 1)


def adam(rate: Any, eps: float, **options: Any) -> Any:
    return Optimizer(name="adam", learning_rate=rate, eps=eps, **options).build()


def rmsprop(rate: Any, decay: float, **options: Any) -> Any:
    plain = {"centered": False, "initial_scale": 0.0}
    return Optimizer(learning_rate=rate, decay=decay, eps=1e-5, **plain | options).build()


# Ours, and optax's own.
OPTIMIZERS = {
    "adam": (adam(1e-4, 1.5e-4), optax.adam(1e-4, eps=1.5e-4)),
    "centered": (
        rmsprop(1e-3, 0.8, centered=True, initial_scale=0.01),
        optax.rmsprop(1e-3, 0.8, 1e-5, centered=True, initial_scale=0.01),
    ),
    "rmsprop": (rmsprop(1e-4, 0.95), optax.rmsprop(1e-4, 0.95, 1e-5)),
    "momentum": (rmsprop(1e-4, 0.95, momentum=0.9), optax.rmsprop(1e-4, 0.95, 1e-5, momentum=0.9)),
    "schedule": (adam(falling, 1e-4), optax.adam(falling, eps=1e-4)),
    "adamw": (adam(falling, 1e-4, weight_decay=20), optax.adamw(falling, eps=1e-4, weight_decay=20)),
    "rms schedule": (rmsprop(falling, 0.9), optax.rmsprop(falling, eps=1e-5)),
    "unlabelled": (optax.adam(1e-4, eps=1e-4), optax.adam(1e-4, eps=1e-4)),
}

Outputs = Callable[[Any, jax.Array], Any]


class Network(nn.Module):
    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        return nn.Dense(3)(NatureTorso(name="torso")(states))


def plain(variables: Any, states: jax.Array) -> Any:
    return Network().apply(variables, states)


def penalised(layer: str) -> Outputs:
    return lambda v, states: plain(v, states) + jnp.square(v["params"]["torso"][layer]["kernel"]).mean() * 100


def make_step(path: str, optimizer: optax.GradientTransformation, outputs: Outputs = plain) -> Any:
    def step(variables: Any, state: Any, states: jax.Array) -> Any:
        def loss_fn(variables: Any) -> tuple[jax.Array, jax.Array]:
            errors = outputs(variables, states) - 1
            return jnp.square(errors).mean(), errors

        with use_path(path):
            if isinstance(site := find_site(loss_fn, variables, optimizer), Site):
                (loss, aux), gradient = differentiate(loss_fn, variables, site)
                variables, state, finite, _ = descend(gradient, variables, state, optimizer, None)
                return variables, state, jnp.where(finite, loss, jnp.nan), aux
            (loss, aux), gradient = jax.value_and_grad(loss_fn, has_aux=True)(variables)
        updates, state = optimizer.update(gradient, state, variables)
        return optax.apply_updates(variables, updates), state, loss, aux

    return jax.jit(step, donate_argnums=(0, 1))


@functools.cache
def make_states(seed: int, shape: tuple[int, ...] = SHAPE) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < 0.001, 255, 87).astype(np.uint8)


@functools.cache
def random_weights(network: nn.Module, shape: tuple[int, ...] = SHAPE) -> Any:
    rng, shapes = (
        np.random.default_rng(0),
        jax.eval_shape(network.init, jax.random.key(0), make_states(0, shape)),
    )
    return jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32) / 25, shapes)


@pytest.fixture(scope="module")
def initial() -> Any:
    return random_weights(Network())


def train(step: Any, optimizer: optax.GradientTransformation, initial: Any) -> Any:
    variables = jax.tree.map(jnp.array, initial)
    state = optimizer.init(variables)
    for seed in range(4):
        variables, state, loss, aux = step(variables, state, make_states(seed))
    return jax.tree.map(np.subtract, jax.device_get(variables), initial), state, loss, aux


def assert_same_training(actual: Any, expected: Any) -> None:
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        assert np.abs(a - e).max() <= 1e-3 * np.abs(e).max()


def is_fused(step: Any, optimizer: optax.GradientTransformation, variables: Any) -> bool:
    text = step.lower(variables, optimizer.init(variables), make_states(0)).as_text()
    return bool(re.search(r"@batch_rl_backward.*rule = [1-9]", text))


@pytest.fixture(scope="module", params=OPTIMIZERS)
def case(request: pytest.FixtureRequest, initial: Any) -> Any:
    ours, theirs = OPTIMIZERS[request.param]
    return request.param, make_step("sparse", ours), train(make_step("xla", theirs), theirs, initial)


@pytest.mark.usefixtures("each_instruction_set")
def test_steps_match_optax(case: Any, initial: Any) -> None:
    name, step, expected = case
    optimizer = OPTIMIZERS[name][0]
    assert is_fused(step, optimizer, initial) == (name not in ("momentum", "unlabelled"))
    assert_same_training(train(step, optimizer, initial), expected)


UNUSUAL_LOSSES: dict[str, tuple[Outputs, bool]] = {
    "torso twice": (lambda v, x: plain(v, x) + plain(v, x[::-1] // 2), True),
    "other sizes": (lambda v, x: plain(v, x) * plain(v, x[:2] // 2).sum() + plain(v, x[:1]), True),
    "other frames": (lambda v, x: plain(v, x) + plain(v, x[:, :35]), False),
    "one call in jit": (lambda v, x: plain(v, x) + jax.jit(lambda x: plain(v, x))(x // 2), False),
    "no torso": (lambda v, x: v["params"]["Dense_0"]["kernel"], False),
    "dense penalty": (penalised("Dense_0"), False),
    "conv penalty": (penalised("Conv_1"), True),
    "scaled weights": (lambda v, x: plain(jax.tree.map(lambda w: w / 2, v), x), False),
    "stopped gradient": (lambda v, x: jax.lax.stop_gradient(plain(v, x)), True),
    "inner jit": (lambda v, x: jax.jit(lambda x: plain(v, x))(x), False),
    "inner vmap": (lambda v, x: jax.vmap(lambda x: plain(v, x))(x.reshape(2, 3, *SHAPE[1:])), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL_LOSSES)
def test_fuses_only_where_that_is_valid(name: str, initial: Any) -> None:
    (outputs, fusable), (ours, theirs) = UNUSUAL_LOSSES[name], OPTIMIZERS["adam"]
    step = make_step("sparse", ours, outputs)
    assert is_fused(step, ours, initial) == fusable
    assert_same_training(
        train(step, ours, initial), train(make_step("xla", theirs, outputs), theirs, initial)
    )


def test_only_the_kernels_touch_the_dense_kernel(initial: Any) -> None:
    optimizer = OPTIMIZERS["adam"][0]
    lowered = make_step("sparse", optimizer).lower(initial, optimizer.init(initial), make_states(0))
    makers = re.findall(rf"= {re.escape(DENSE_KERNEL)}\S* ([\w-]+)\(", lowered.compile().as_text())
    assert set(makers) == {"parameter", "get-tuple-element"}


def test_inputs_that_were_not_donated_stay_intact(initial: Any) -> None:
    optimizer = OPTIMIZERS["adam"][0]
    variables = jax.tree.map(jnp.array, initial)
    step = jax.jit(make_step("sparse", optimizer).__wrapped__)
    jax.block_until_ready(step(variables, optimizer.init(variables), make_states(0)))
    assert jax.tree.all(jax.tree.map(np.array_equal, variables, initial))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_weight_in_a_skipped_row_reaches_the_loss(value: float, initial: Any) -> None:
    optimizer = OPTIMIZERS["adam"][0]
    variables = jax.tree.map(np.array, initial)
    variables["params"]["torso"]["Dense_0"]["kernel"][100, 7] = value
    step = make_step("sparse", optimizer)
    assert np.isnan(step(variables, optimizer.init(variables), np.zeros(SHAPE, np.uint8))[2])


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("name", ["adam", "centered", "rmsprop"])
def test_skipping_idle_rows_changes_no_bit(name: str) -> None:
    initial = random_weights(Network(), SMALL_SHAPE)
    actual, most_owed = train_long(name, initial, skip=True)
    expected, _ = train_long(name, initial, skip=False)
    assert most_owed == 255  # Some rows rested until their counts were full.
    assert jax.tree.all(jax.tree.map(np.array_equal, actual, expected))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def counting_step(name: str, skip: bool, variables: Any, state: Any, idle: Any, states: Any) -> Any:
    optimizer = OPTIMIZERS[name][0]

    def loss_fn(variables: Any) -> tuple[jax.Array, int]:
        return jnp.square(plain(variables, states) - 1).mean(), 0

    with use_path("sparse"):
        _, gradient = differentiate(loss_fn, variables, find_site(loss_fn, variables, optimizer))
        idle = (idle or no_idle_rows(gradient, optimizer)) if skip else None
        variables, state, _, idle = descend(gradient, variables, state, optimizer, idle)
    return variables, state, idle


def train_long(name: str, initial: Any, skip: bool) -> Any:
    """Noise now and then wakes rows that the other states leave idle."""
    optimizer, variables = OPTIMIZERS[name][0], jax.tree.map(jnp.array, initial)
    state, idle, most_owed = optimizer.init(variables), None, 0
    for seed in range(262):
        states = make_states(seed, SMALL_SHAPE)
        if seed % 50 == 3:
            states = np.random.default_rng(seed).integers(256, size=SMALL_SHAPE, dtype=np.uint8)
        variables, state, idle = counting_step(name, skip, variables, state, idle, states)
        most_owed = max(most_owed, np.asarray(idle.counts).max() if idle else 0)
    return (variables, catch_up(state, optimizer, idle) if idle else state), most_owed


def test_the_fused_step_takes_the_other_forms_of_the_torso() -> None:
    torso, (ours, theirs) = NatureTorso(layer_norm=True, motion_gain=4.0), OPTIMIZERS["adam"]
    start = random_weights(torso)
    step = make_step("sparse", ours, torso.apply)
    assert is_fused(step, ours, start)
    assert_same_training(
        train(step, ours, start), train(make_step("xla", theirs, torso.apply), theirs, start)
    )
