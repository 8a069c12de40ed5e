"""The native calls as JAX functions. csrc/handlers.cc is the other side."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from batch_rl.kernels import native, paths

CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, window, stride
FEATURES = 512
DENSE_KERNEL, DENSE_BIAS = 3, 7  # among the leaves of Weights


class Weights(NamedTuple):
    """The torso's float32 parameters in Flax's layout: three convolutions, then the dense layer."""

    kernels: tuple[jax.Array, ...]
    biases: tuple[jax.Array, ...]


class Rule(enum.IntEnum):
    """What the backward pass makes of the dense kernel. Mirrors csrc/torso.h, as does Settings."""

    GRADIENT = 0
    ADAM = 1
    RMSPROP = 2
    CENTERED_RMSPROP = 3


class Settings(NamedTuple):
    rate: ArrayLike = 0.0
    eps: ArrayLike = 0.0
    correction: ArrayLike = 1.0
    m_decay: ArrayLike = 0.0
    m_gain: ArrayLike = 0.0
    v_decay: ArrayLike = 0.0
    v_gain: ArrayLike = 0.0


class Step(NamedTuple):
    rule: Rule = Rule.GRADIENT
    settings: Settings = Settings()
    moments: tuple[jax.Array, ...] = ()  # of the dense kernel: v, then m if the rule has one
    idle: jax.Array | None = None  # per row of the dense kernel: see `fused.IdleRows`


def kernel_shapes(planes: int, height: int, width: int) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []
    for channels, window, stride in CONVOLUTIONS:
        shapes.append((window, window, planes, channels))
        planes, height, width = channels, -(-height // stride), -(-width // stride)
    return [*shapes, (height * width * planes, FEATURES)]


def _check_shapes(weights: Weights, images: jax.Array) -> None:
    """The native code trusts them."""
    shapes = kernel_shapes(*images.shape[1:])
    expected = shapes + [shape[-1:] for shape in shapes]
    if (found := [array.shape for array in (*weights.kernels, *weights.biases)]) != expected:
        raise ValueError(f"Images of shape {images.shape} need weights of shapes {expected}, not {found}.")


def forward(weights: Weights, images: jax.Array, *, keep_tape: bool) -> tuple[jax.Array, jax.Array]:
    """Returns the features of uint8 images (batch, planes, height, width), and the tape for `backward`."""
    _check_shapes(weights, images)
    library = native.load()
    results = (
        jax.ShapeDtypeStruct((len(images), FEATURES), jnp.float32),
        jax.ShapeDtypeStruct((library.tape_bytes(images.shape) if keep_tape else 0,), jnp.uint8),
    )
    call = jax.ffi.ffi_call(native.FORWARD, results, vmap_method="sequential")
    features, tape = call(
        images, *weights.kernels, *weights.biases, threads=np.int32(paths.forward_threads())
    )
    return features, tape


def act(
    weights: Weights, images: jax.Array, memo: jax.Array, fresh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`forward` for images that resemble the last call's. Returns the features, and the next call's memo."""
    _check_shapes(weights, images)
    assert memo.shape == (native.load().memo_bytes(images.shape),)
    results = (
        jax.ShapeDtypeStruct((len(images), FEATURES), jnp.float32),
        jax.ShapeDtypeStruct(memo.shape, memo.dtype),
    )
    call = jax.ffi.ffi_call(native.ACT, results, input_output_aliases={0: 1})
    features, memo = call(
        memo, fresh, images, *weights.kernels, *weights.biases, threads=np.int32(paths.forward_threads())
    )
    return features, memo


def backward(
    weights: Weights,
    image_shape: tuple[int, ...],
    features: jax.Array,
    tape: jax.Array,
    cotangent: jax.Array,
    step: Step,
) -> tuple[Weights, tuple[jax.Array, ...], jax.Array]:
    """Returns the weights' gradients, the new moments and the new counts of idle rows.

    Under an optimiser's rule, the new dense kernel takes the place of its gradient. If that kernel
    holds a non-finite weight, the dense bias's gradient holds a NaN.
    """
    settings = jnp.stack([jnp.asarray(value, jnp.float32) for value in step.settings])
    idle = jnp.zeros(0, jnp.uint8) if step.idle is None else step.idle
    inputs = (tape, features, cotangent, settings, idle, *weights.kernels, *step.moments)
    results = [
        jax.ShapeDtypeStruct(x.shape, x.dtype)
        for x in (idle, *weights.kernels, *weights.biases, *step.moments)
    ]
    # Input -> result, for the counts, the dense kernel and its moments.
    aliases = {4: 0, 8: 4} | {9 + i: 9 + i for i in range(len(step.moments))} if step.moments else {}
    call = jax.ffi.ffi_call(native.BACKWARD, results, vmap_method="sequential", input_output_aliases=aliases)
    planes, height, width = map(np.int32, image_shape[1:])
    idle, *out = call(*inputs, planes=planes, height=height, width=width, rule=np.int32(step.rule))
    return Weights(tuple(out[:4]), tuple(out[4:8])), tuple(out[8:]), idle


def catch_up(moment: jax.Array, decay: ArrayLike, idle: jax.Array) -> jax.Array:
    """Returns a moment of the dense kernel after the steps that its idle rows owe."""
    result = jax.ShapeDtypeStruct(moment.shape, moment.dtype)
    call = jax.ffi.ffi_call(native.CATCH_UP, result, input_output_aliases={1: 0})
    return call(idle, moment, decay=np.asarray(decay, np.float32)[()])
