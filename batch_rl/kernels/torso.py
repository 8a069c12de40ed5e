"""The convolutional torso of the Nature DQN, as a Flax module with two implementations."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp

from batch_rl.kernels import calls, paths
from batch_rl.kernels.calls import Weights

# Maps the weights and uint8 images (batch, planes, height, width) to features.
Implementation = Callable[[Weights, jax.Array], jax.Array]

_LAYER_NAMES = ("Conv_0", "Conv_1", "Conv_2", "Dense_0")


class NatureTorso(nn.Module):
    """Maps states (batch, height, width, stack) with values 0-255 to (batch, 512) features."""

    kernel_init: jax.nn.initializers.Initializer = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        if states.ndim != 4:
            raise ValueError(f"NatureTorso takes states (batch, height, width, stack), not {states.shape}.")
        images = jnp.moveaxis(states, -1, 1)
        layers = [
            _Layer(shape, self.kernel_init, name=name)()
            for name, shape in zip(_LAYER_NAMES, calls.kernel_shapes(*images.shape[1:]), strict=True)
        ]
        weights = Weights(*zip(*layers, strict=True))
        if paths.current_path() == "sparse" and _suits_kernels(weights, images):
            return _implementation.get()(weights, images)
        return _xla_features(weights, states)


class _Layer(nn.Module):
    """The parameters of an `nn.Conv` or `nn.Dense`, under the same names and random keys."""

    shape: tuple[int, ...]
    kernel_init: jax.nn.initializers.Initializer

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", self.kernel_init, self.shape, jnp.float32)
        return kernel, self.param("bias", nn.initializers.zeros, self.shape[-1:], jnp.float32)


def _suits_kernels(weights: Weights, images: jax.Array) -> bool:
    float32 = all(array.dtype == jnp.float32 for array in jax.tree.leaves(weights))
    return float32 and images.dtype == jnp.uint8 and images.size > 0


def _xla_features(weights: Weights, states: jax.Array) -> jax.Array:
    x = states.astype(jnp.float32) / 255
    for (_, _, stride), kernel, bias in zip(calls.CONVOLUTIONS, *weights, strict=False):
        x = jax.lax.conv_general_dilated(
            x, kernel.astype(x.dtype), (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = nn.relu(x + bias)
    return nn.relu(jax.lax.collapse(x, 1) @ weights.kernels[-1] + weights.biases[-1])


def sparse_features(weights: Weights, images: jax.Array) -> jax.Array:
    """The kernels' implementation, for plain `jax.grad`."""
    return _sparse(images.shape, weights, images)


_Residuals = tuple[Weights, jax.Array, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sparse(shape: tuple[int, ...], weights: Weights, images: jax.Array) -> jax.Array:
    return calls.forward(weights, images, keep_tape=False)[0]


def _sparse_forward(
    shape: tuple[int, ...], weights: Weights, images: jax.Array
) -> tuple[jax.Array, _Residuals]:
    features, tape = calls.forward(weights, images, keep_tape=True)
    return features, (weights, features, tape)


def _sparse_backward(
    shape: tuple[int, ...], residuals: _Residuals, cotangent: jax.Array
) -> tuple[Weights, None]:
    weights, features, tape = residuals
    return calls.backward(weights, shape, features, tape, cotangent, calls.Step())[0], None


_sparse.defvjp(_sparse_forward, _sparse_backward)

_implementation: contextvars.ContextVar[Implementation] = contextvars.ContextVar(
    "torso_implementation", default=sparse_features
)


@contextlib.contextmanager
def intercept(implementation: Implementation) -> Iterator[None]:
    """Hands the torso calls that would go to the kernels to another function."""
    token = _implementation.set(implementation)
    try:
        yield
    finally:
        _implementation.reset(token)
