"""The kernels' fused gradient step against optax on plain XLA."""

import functools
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
from batch_rl.kernels.descent import Descent
from batch_rl.kernels.fused import PartialGradient, differentiate, find_site
from batch_rl.kernels.torso import Site

pytestmark = pytest.mark.usefixtures("library")

SHAPE = (6, 36, 20, 4)
SMALL_SHAPE = (3, 20, 12, 4)  # For hundreds of steps.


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


def make_gradient(path: str, optimizer: Any, outputs: Outputs = plain) -> Any:
    @jax.jit
    def gradient(variables: Any, state: Any, states: jax.Array) -> Any:
        def loss_fn(variables: Any) -> tuple[jax.Array, jax.Array]:
            errors = outputs(variables, states) - 1
            return jnp.square(errors).mean(), errors

        with use_path(path):
            if isinstance(site := find_site(loss_fn, variables, optimizer), Site):
                return differentiate(loss_fn, variables, site, optimizer.settings_at(state))
            return jax.value_and_grad(loss_fn, has_aux=True)(variables)

    return gradient


@functools.partial(jax.jit, static_argnums=0)
def plain_step(optimizer: Any, gradient: Any, variables: Any, state: Any) -> Any:
    updates, state = optimizer.update(gradient, state, variables)
    return optax.apply_updates(variables, updates), state


class Training:
    def __init__(self, gradient: Any, optimizer: Any, initial: Any, threads: int | None = None):
        self.gradient, self.optimizer, self.threads, self.descent = gradient, optimizer, threads, None
        self.variables = jax.tree.map(jnp.array, initial)
        self.state = optimizer.init(self.variables)

    def step(self, states: np.ndarray) -> Any:
        results, gradient = self.gradient(self.variables, self.state, states)
        if not isinstance(gradient, PartialGradient):
            self.variables, self.state = plain_step(self.optimizer, gradient, self.variables, self.state)
            return results
        if not self.descent:
            owned = self.variables, self.state, jnp.int32(0)
            self.descent = Descent(gradient.site, self.optimizer, *owned, self.threads)
            self.variables, self.state = self.descent.variables, self.descent.state
        self.finite = self.descent.step(gradient)
        return results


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


def train(gradient: Any, optimizer: Any, initial: Any, *, fused: bool = False, **options: Any) -> Any:
    training = Training(gradient, optimizer, initial, **options)
    for seed in range(4):
        results = training.step(make_states(seed))
    assert bool(training.descent) == fused
    if fused:
        training.descent.catch_up()
        assert training.descent.steps == 4 and training.finite
    return jax.tree.map(np.subtract, jax.device_get(training.variables), initial), training.state, results


def assert_same_training(actual: Any, expected: Any) -> None:
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        assert np.abs(a - e).max() <= 1e-3 * np.abs(e).max()


@pytest.fixture(scope="module", params=OPTIMIZERS)
def case(request: pytest.FixtureRequest, initial: Any) -> Any:
    ours, theirs = OPTIMIZERS[request.param]
    return request.param, make_gradient("sparse", ours), train(make_gradient("xla", theirs), theirs, initial)


@pytest.mark.usefixtures("each_instruction_set")
def test_steps_match_optax(case: Any, initial: Any) -> None:
    name, gradient, expected = case
    fused = name not in ("momentum", "unlabelled")
    assert_same_training(train(gradient, OPTIMIZERS[name][0], initial, fused=fused), expected)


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
    assert_same_training(
        train(make_gradient("sparse", ours, outputs), ours, initial, fused=fusable),
        train(make_gradient("xla", theirs, outputs), theirs, initial),
    )


ADAM = OPTIMIZERS["adam"][0]
ADAM_GRADIENT = make_gradient("sparse", ADAM)


def is_same(first: Any, second: Any) -> bool:
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def test_threads_change_no_bit(initial: Any) -> None:
    assert is_same(*(train(ADAM_GRADIENT, ADAM, initial, fused=True, threads=n) for n in (1, 2)))


@pytest.mark.parametrize("held", ["as a view", "by numpy"])
def test_memory_that_something_else_can_see_stays_intact(held: str, initial: Any) -> None:
    training = Training(ADAM_GRADIENT, ADAM, initial)
    seen = jax.tree.map(np.asarray, training.variables)
    if held == "by numpy":
        training.variables = jax.device_put(seen, may_alias=True)
    training.step(make_states(0))
    assert is_same(seen, initial) and not is_same(training.variables, initial)


def test_moments_that_were_one_array_part_ways(initial: Any) -> None:
    training = Training(ADAM_GRADIENT, ADAM, initial)
    zeros = jax.tree.map(np.zeros_like, initial)
    training.state = training.state[0]._replace(mu=zeros, nu=zeros), *training.state[1:]
    training.step(make_states(0))
    assert not is_same(*ADAM.moments(training.state))


def test_only_params_are_trained(initial: Any) -> None:
    optimizer, start = OPTIMIZERS["adamw"][0], {**initial, "constants": {"scale": np.ones(3, np.float16)}}
    moves, *_ = train(make_gradient("sparse", optimizer), optimizer, start, fused=True)
    assert not moves["constants"]["scale"].any() and moves["params"]["Dense_0"]["bias"].all()


def test_parameters_of_another_type_take_the_plain_step(initial: Any) -> None:
    start = {
        "params": {**initial["params"], "Dense_0": jax.tree.map(np.float16, initial["params"]["Dense_0"])}
    }
    train(ADAM_GRADIENT, ADAM, start, fused=False)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_weight_in_a_skipped_row_is_reported(value: float, initial: Any) -> None:
    variables = jax.tree.map(np.array, initial)
    variables["params"]["torso"]["Dense_0"]["kernel"][100, 7] = value
    training = Training(ADAM_GRADIENT, ADAM, variables)
    training.step(np.zeros(SHAPE, np.uint8))
    assert not training.finite


@pytest.fixture(scope="module", params=["adam", "centered", "rmsprop"])
def rule(request: pytest.FixtureRequest) -> Any:
    optimizer = OPTIMIZERS[request.param][0]
    return make_gradient("sparse", optimizer), optimizer


@pytest.mark.usefixtures("each_instruction_set")
def test_skipping_idle_rows_changes_no_bit(rule: Any) -> None:
    (actual, most_owed), (expected, never) = train_long(*rule, skip=True), train_long(*rule, skip=False)
    assert most_owed == 255 and never <= 1  # Some rows rested until their counts were full.
    assert is_same(actual, expected)


def train_long(gradient: Any, optimizer: Any, skip: bool) -> Any:
    """Noise now and then wakes rows that the other states leave idle."""
    training, most_owed = Training(gradient, optimizer, random_weights(Network(), SMALL_SHAPE)), 0
    for seed in range(262):
        states = make_states(seed, SMALL_SHAPE)
        if seed % 50 == 3:
            states = np.random.default_rng(seed).integers(256, size=SMALL_SHAPE, dtype=np.uint8)
        training.step(states)
        most_owed = max(most_owed, training.descent._idle.max())
        if not skip:
            training.descent.catch_up()  # Then every row takes the next step.
    training.descent.catch_up()
    return (training.variables, training.state), most_owed


def test_the_fused_step_takes_the_other_forms_of_the_torso() -> None:
    torso, (ours, theirs) = NatureTorso(layer_norm=True, motion_gain=4.0), OPTIMIZERS["adam"]
    start = random_weights(torso)
    assert_same_training(
        train(make_gradient("sparse", ours, torso.apply), ours, start, fused=True),
        train(make_gradient("xla", theirs, torso.apply), theirs, start),
    )
