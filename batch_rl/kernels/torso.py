"""The torso as one differentiable JAX function, and the means by which a memo or the fused step takes it over."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batch_rl.kernels import calls, native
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
    return calls.backward(layout, *residuals, cotangent), None


sparse_features.defvjp(_sparse_forward, _sparse_backward)

_implementation = contextvars.ContextVar[Implementation]("torso_implementation", default=sparse_features)


_sources = contextvars.ContextVar[tuple[tuple[jax.Array, jax.Array, int], ...]]("torso_sources", default=())


@contextlib.contextmanager
def reading_in_place(*sources: tuple[jax.Array, Any, int]) -> Iterator[None]:
    """Inside the block, the kernels read these states where their frames lie, so that XLA need not copy those.

    A source is some states, the frames (B, W, height, width) that they were stacked from, and the first one's index.
    """
    token = _sources.set(tuple(source for source in sources if source[1].ndim == 4))
    try:
        yield
    finally:
        _sources.reset(token)


def fast_features(layout: Layout, weights: Weights, states: jax.Array) -> jax.Array | None:
    """Returns the features of states (B, height, width, planes) from the kernels.

    It returns None if the path is not "sparse", or the kernels do not take these types.
    """
    float32 = all(array.dtype == jnp.float32 for array in jax.tree.leaves(weights))
    if not (calls.on_sparse_path() and float32 and states.dtype == jnp.uint8 and states.size):
        return None
    for known, frames, first in _sources.get():
        if known is states:
            return _implementation.get()(layout._replace(first_plane=first), weights, frames)
    return _implementation.get()(layout, weights, jnp.moveaxis(states, -1, 1))


@contextlib.contextmanager
def intercept(implementation: Implementation = sparse_features) -> Iterator[None]:
    """Inside the block, torso calls on the sparse path go to `implementation`.

    With no argument, it suspends an enclosing interception.
    """
    token = _implementation.set(implementation)
    try:
        yield
    finally:
        _implementation.reset(token)


class Site(NamedTuple):
    """Describes all the calls that a function makes of one torso."""

    indices: tuple[int, ...]  # The positions of the torso's weights among the leaves of the variables.
    layout: Layout  # The layout of all the calls' images, taken as one batch.
    batches: tuple[int, ...]  # The batch size of each call.
    shared: tuple[int, ...]  # Those of `indices` whose weights something else reads too.


def only_site(function: Callable[[Any], Any], variables: Any) -> Site | str:
    """Returns the torso calls if they are all of one torso, which takes its weights straight from `variables`.

    Otherwise returns the reason why not.
    """
    torsos: set[tuple[tuple[int, ...], Layout]] = set()
    batches: list[int] = []

    def survey(variables: Any) -> Any:
        index_of = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves(variables))}

        def record(layout: Layout, weights: Weights, images: jax.Array) -> jax.Array:
            indices = tuple(index_of.get(id(x), -1) for x in jax.tree.leaves(weights))
            torsos.add((indices, layout._replace(batch=0, first_plane=0)))
            batches.append(layout.batch)
            return sparse_features(layout, weights, images)

        with intercept(record):
            return function(variables)

    jaxpr = jax.make_jaxpr(survey)(variables)
    if not torsos:
        return "the network does not apply NatureTorso to uint8 frames"
    if len(torsos) > 1:
        return "the network has more than one NatureTorso"
    ((indices, layout),) = torsos
    if not layout.dense:
        return "the network has a hidden layer of its own, so the kernels run only its convolutions"
    if -1 in indices:
        return "NatureTorso's weights are changed before they are applied"
    kernel = jaxpr.jaxpr.invars[indices[calls.DENSE_KERNEL]]
    # Only the torso calls may read the dense kernel. A weight penalty shows up as an extra reader, scan or jit as
    # a different primitive, and vmap as a different output shape. A tape or a memo could not be passed out of
    # those transformations.
    uses = [
        equation.primitive.name.startswith("custom_vjp_call") and equation.outvars[0].aval.shape
        for equation in jaxpr.eqns
        if any(var is kernel for var in equation.invars)
    ]
    if uses != [(batch, calls.FEATURES) for batch in batches]:
        return "NatureTorso's dense weights are read elsewhere, or under jit, scan or vmap"
    readers = collections.Counter(id(var) for equation in jaxpr.eqns for var in equation.invars)
    shared = tuple(i for i in indices if readers[id(jaxpr.jaxpr.invars[i])] != len(batches))
    return Site(indices, layout._replace(batch=sum(batches)), tuple(batches), shared)


def empty_memo(function: Callable[[Any], jax.Array], variables: Any) -> jax.Array | None:
    """Returns an empty memo for `function`, or None unless it makes exactly one torso call that can use a memo."""
    site = only_site(function, variables)
    if not isinstance(site, Site) or len(site.batches) > 1:
        return None
    return jax.device_put(np.zeros(native.load().memo_bytes(site.layout.native), np.uint8), may_alias=False)


def with_memo(
    function: Callable[..., jax.Array], memo: jax.Array, fresh: jax.Array, *arguments: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns `function(*arguments)`, and the next call's memo. Call it under `jax.jit`, with `memo` donated.

    `fresh` must be true unless `memo` is from a call with the same weights.
    """

    def run(layout: Layout, weights: Weights, images: jax.Array) -> jax.Array:
        nonlocal memo
        features, memo = calls.act(layout, weights, images, memo, fresh)
        return features

    with intercept(run):
        return function(*arguments), memo
