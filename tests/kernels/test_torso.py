"""The sparse torso against Flax's own layers."""

import functools
import hashlib
import os
import subprocess
import sys
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batch_rl.agents.torsos import NatureTorso
from batch_rl.errors import UserError
from batch_rl.kernels import calls
from batch_rl.kernels.calls import use_path

pytestmark = pytest.mark.usefixtures("library")

Shape = tuple[int, int, int, int]  # batch, height, width, stack
KINDS = ("sprites", "noise", "zeros", "identical", "twins")


class Form(NamedTuple):
    padding: str = "SAME"
    layer_norm: bool = False
    motion_gain: float | None = None
    dense: bool = True


DOPAMINE, PQN, EXPERT = Form(), Form("VALID", True), Form("VALID", motion_gain=4.0)


def stress_motion(states: jax.Array, gain: float, padding: str) -> jax.Array:
    """What `motion_gain` means, done to each 8 x 8 patch of pixels. The patches are then laid side by side."""
    patches = jax.lax.conv_general_dilated_patches(
        states, (8, 8), (4, 4), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    patches = patches.reshape(*patches.shape[:3], -1, 8, 8)  # batch, row, column, frame, y, x
    still = patches.mean(axis=3, keepdims=True)
    patches = gain * (patches - still) + still - patches.mean(axis=(3, 4, 5), keepdims=True)
    batch, rows, columns, frames = patches.shape[:4]
    return patches.transpose(0, 1, 4, 2, 5, 3).reshape(batch, 8 * rows, 8 * columns, frames)


class FlaxTorso(nn.Module):
    form: Form = DOPAMINE

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        def activate(x):
            return nn.relu(nn.LayerNorm(use_fast_variance=False)(x) if self.form.layer_norm else x)

        init, padding = nn.initializers.xavier_uniform(), self.form.padding
        x = states.astype(jnp.float32) / 255
        if gain := self.form.motion_gain:
            x = activate(
                nn.Conv(32, (8, 8), (8, 8), "VALID", kernel_init=init)(stress_motion(x, gain, padding))
            )
        else:
            x = activate(nn.Conv(32, (8, 8), (4, 4), padding, kernel_init=init)(x))
        x = activate(nn.Conv(64, (4, 4), (2, 2), padding, kernel_init=init)(x))
        x = activate(nn.Conv(64, (3, 3), (1, 1), padding, kernel_init=init)(x))
        x = x.reshape(len(x), -1)
        return activate(nn.Dense(512, kernel_init=init)(x)) if self.form.dense else x


def make_states(rng: np.random.Generator, shape: Shape, kind: str = "sprites") -> np.ndarray:
    if kind == "noise":
        return rng.integers(256, size=shape, dtype=np.uint8)
    states = np.zeros(shape, np.uint8)
    if kind != "zeros":
        states[:, shape[1] // 4 :] = 87
        states[:, :, -3:] = 200
        for state in states:
            for _ in range(3):
                y, x, plane = rng.integers(shape[1:])
                state[y : y + 3, x : x + 2, plane:] = rng.integers(256)
    if kind == "twins":  # Each half of a state is one of three, so most states share it with others.
        upper, lower = rng.integers(min(3, len(states)), size=(2, len(states)))
        return np.concatenate([states[upper, : shape[1] // 2], states[lower, shape[1] // 2 :]], axis=1)
    return states[[0] * len(states)] if kind == "identical" else states


@functools.cache
def traced_shapes(shape: Shape, form: Form) -> tuple[Any, Any]:
    """The shapes of the features, and of the variables."""
    return jax.eval_shape(FlaxTorso(form).init_with_output, jax.random.key(0), np.zeros(shape, np.uint8))


def make_variables(rng: np.random.Generator, shape: Shape, form: Form = DOPAMINE) -> Any:
    def draw(path, leaf):
        noise = rng.standard_normal(leaf.shape, np.float32)
        if path[-1].key == "kernel":
            return noise * float(np.sqrt(2 / np.prod(leaf.shape[:-1])))
        return noise / 10 + (path[-1].key == "scale")

    return jax.tree.map_with_path(draw, traced_shapes(shape, form)[1])


def apply(path: str, variables: Any, states: Any, form: Form = DOPAMINE) -> Any:
    if path == "flax":
        return FlaxTorso(form).apply(variables, states)
    with use_path(path):
        return NatureTorso(**form._asdict()).apply(variables, states)


features = jax.jit(apply, static_argnums=(0, 3))


@functools.partial(jax.jit, static_argnums=(0, 4))
def features_and_gradients(
    path: str, variables: Any, states: Any, cotangent: Any, form: Form = DOPAMINE
) -> Any:
    values, pull_back = jax.vjp(lambda v: apply(path, v, states, form), variables)
    return values, pull_back(cotangent)


def assert_close(actual: Any, expected: Any) -> None:
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.abs(np.asarray(a) - np.asarray(e)).max() <= 2e-5 * np.abs(np.asarray(e)).max() + 1e-6


def check(shape: Shape, kind: str, seed: int, path: str = "sparse", form: Form = DOPAMINE) -> None:
    rng = np.random.default_rng(seed)
    variables, states = make_variables(rng, shape, form), make_states(rng, shape, kind)
    cotangent = rng.standard_normal(traced_shapes(shape, form)[0].shape, np.float32)
    actual = features_and_gradients(path, variables, states, cotangent, form)
    assert_close(actual, features_and_gradients("flax", variables, states, cotangent, form))
    assert_close(features(path, variables, states, form), actual[0])


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(
    "shape",
    [(5, 84, 84, 4), (1, 84, 84, 4), (3, 13, 103, 5), (2, 1, 1, 1), (260, 9, 6, 2), (37, 84, 12, 4)],
    ids=str,
)
def test_values_and_gradients_match_flax(shape: Shape) -> None:
    for kind in KINDS:
        check(shape, kind, seed=0)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((5, 84, 84, 4), PQN),
        ((1, 36, 47, 4), PQN),
        ((35, 43, 39, 3), Form("VALID", False)),  # The last pixels of both axes are never read.
        ((35, 13, 40, 4), Form("SAME", True)),
        ((5, 36, 45, 4), EXPERT),
        ((35, 29, 40, 4), Form(dense=False)),
        ((1, 44, 47, 4), Form("VALID", True, dense=False)),
        ((4, 44, 36, 2), Form("VALID", True, 4.0, dense=False)),
    ],
    ids=str,
)
def test_the_other_forms_of_the_torso_match_flax(shape: Shape, form: Form) -> None:
    for kind in KINDS:
        check(shape, kind, seed=0, form=form)


def test_frames_too_small_to_go_unpadded_are_refused() -> None:
    with pytest.raises(UserError, match="at least 36 pixels a side, not 84 x 35"):
        jax.eval_shape(
            NatureTorso(padding="VALID").init, jax.random.key(0), np.zeros((1, 84, 35, 4), np.uint8)
        )


@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 40), st.integers(1, 110), st.integers(1, 9)),
    kind=st.sampled_from(KINDS),
    seed=st.integers(0, 1000),
)
def test_any_shape_matches_flax(shape: Shape, kind: str, seed: int) -> None:
    check(shape, kind, seed)


def test_xla_path_matches_flax() -> None:
    check((3, 13, 103, 5), "noise", seed=0, path="xla")
    check((3, 36, 45, 2), "noise", seed=0, path="xla", form=PQN)
    check((3, 9, 20, 3), "noise", seed=0, path="xla", form=Form(motion_gain=2.5, dense=False))


def test_initial_parameters_are_those_of_flax_layers() -> None:
    # This generator compiles much faster than the default one.
    states, key = np.zeros((1, 8, 8, 4), np.uint8), jax.random.key(0, impl="unsafe_rbg")
    with use_path("sparse"):
        ours = jax.jit(NatureTorso().init)(key, states)
    jax.tree.map(np.testing.assert_array_equal, ours, jax.jit(FlaxTorso().init)(key, states))


def test_other_inputs_take_xla() -> None:
    rng, shape = np.random.default_rng(0), (2, 8, 8, 4)
    variables, states = make_variables(rng, shape), make_states(rng, shape)
    assert_close(features("sparse", variables, states / 2), features("flax", variables, states / 2))
    assert features("sparse", variables, states[:0]).shape == (0, 512)


def test_independent_branches_do_not_deadlock() -> None:
    rng, shape = np.random.default_rng(0), (4, 30, 30, 4)
    variables, batches = make_variables(rng, shape), [make_states(rng, shape) for _ in range(8)]

    def total(variables: Any) -> jax.Array:
        return jnp.stack([apply("sparse", variables, states).sum() for states in batches]).sum()

    gradient = jax.jit(jax.grad(total))
    first = gradient(variables)
    ones = np.ones((32, 512), np.float32)
    assert_close(first, features_and_gradients("flax", variables, np.concatenate(batches), ones)[1][0])
    for _ in range(20):
        assert jax.tree.all(jax.tree.map(np.array_equal, gradient(variables), first))


def test_vmap() -> None:
    rng, shape = np.random.default_rng(0), (6, 8, 8, 4)
    variables, states = make_variables(rng, shape), make_states(rng, shape)
    mapped = jax.vmap(lambda states: apply("sparse", variables, states))(states.reshape(2, 3, 8, 8, 4))
    assert_close(mapped.reshape(6, 512), features("flax", variables, states))


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("batch", [1, 3])
def test_non_finite_weights_reach_the_features(batch: int) -> None:
    rng, shape = np.random.default_rng(0), (batch, 8, 8, 4)
    for layer in ("Conv_0", "Conv_1", "Conv_2"):
        for name, value in (("kernel", np.nan), ("kernel", -np.inf), ("bias", np.nan)):
            variables = make_variables(rng, shape)
            variables["params"][layer][name].flat[0] = value
            assert np.isnan(features("sparse", variables, make_states(rng, shape, "zeros"))).all()


def test_weights_of_the_wrong_shape_never_reach_native_code() -> None:
    weights = calls.Weights((jnp.zeros(3),) * 4, (jnp.zeros(3),) * 4)
    with pytest.raises(ValueError, match="need weights of shapes"):
        calls.forward(calls.Layout(1, 4, 8, 8), weights, jnp.zeros((1, 4, 8, 8), jnp.uint8), keep_tape=False)


def test_xla_path_lowers_for_cuda_without_the_kernels() -> None:
    rng, shape = np.random.default_rng(0), (2, 8, 8, 4)
    inputs = make_variables(rng, shape), make_states(rng, shape), np.ones((2, 512), np.float32)
    lowered = features_and_gradients.trace("xla", *inputs).lower(lowering_platforms=("cuda",))
    assert "custom_call" not in lowered.as_text()
    assert "@batch_rl_backward" in features_and_gradients.lower("sparse", *inputs).as_text()


def digest() -> str:
    """Hashes the bits of one forward and backward pass."""
    rng, shape = np.random.default_rng(0), (16, 84, 84, 4)
    inputs = make_variables(rng, shape), make_states(rng, shape), np.ones((16, 512), np.float32)
    arrays = jax.tree.leaves(features_and_gradients("sparse", *inputs))
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Needs CPU affinity.")
@pytest.mark.slow
def test_bits_do_not_depend_on_the_number_of_threads() -> None:
    on_one_core = (
        "import os, runpy; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
        f"print(runpy.run_path({__file__!r})['digest']())"
    )
    result = subprocess.run([sys.executable, "-c", on_one_core], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == digest()
