"""The torso's forward and backward passes as one differentiable JAX function, which the fused step can take over."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from batch_rl.kernels import calls, paths
from batch_rl.kernels.calls import Layout, Weights

# Maps the weights and uint8 images (batch, planes, height, width) to features.
Implementation = Callable[[Layout, Weights, jax.Array], jax.Array]
_Residuals = tuple[Weights, jax.Array, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def sparse_features(layout: Layout, weights: Weights, images: jax.Array) -> jax.Array:
    """Computes the torso's features with the C++ kernels. It has a custom gradient, so `jax.grad` works on it."""
    return calls.forward(layout, weights, images, keep_tape=False)[0]


def _sparse_forward(layout: Layout, weights: Weights, images: jax.Array) -> tuple[jax.Array, _Residuals]:
    features, tape = calls.forward(layout, weights, images, keep_tape=True)
    return features, (weights, features, tape)


def _sparse_backward(layout: Layout, residuals: _Residuals, cotangent: jax.Array) -> tuple[Weights, None]:
    return calls.backward(layout, *residuals, cotangent, calls.Step())[0], None


sparse_features.defvjp(_sparse_forward, _sparse_backward)

_implementation: contextvars.ContextVar[Implementation] = contextvars.ContextVar(
    "torso_implementation", default=sparse_features
)


def fast_features(layout: Layout, weights: Weights, images: jax.Array) -> jax.Array | None:
    """Returns the features from the kernels, or None if the path is not "sparse" or they do not take these types."""
    float32 = all(array.dtype == jnp.float32 for array in jax.tree.leaves(weights))
    if paths.current_path() == "sparse" and float32 and images.dtype == jnp.uint8 and images.size:
        return _implementation.get()(layout, weights, images)
    return None


@contextlib.contextmanager
def intercept(implementation: Implementation = sparse_features) -> Iterator[None]:
    """Inside the block, torso calls on the sparse path go to `implementation`.

    The fused step and the memo use this to take over a network's torso. With no argument, it suspends an
    enclosing interception.
    """
    token = _implementation.set(implementation)
    try:
        yield
    finally:
        _implementation.reset(token)
