"""Speeds up acting by recomputing only the parts of the torso whose pixels have changed since the last step.

The *memo* is a byte array in which the kernels keep the last step's images and activations.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from batch_rl.kernels import calls, native, torso
from batch_rl.kernels.site import Site, only_site

MOST_STATES = 32  # A memo takes half a megabyte per state, and pays only while it stays in the cache.


def empty_memo(function: Callable[[Any], jax.Array], variables: Any) -> jax.Array | None:
    """Returns an empty memo for `function`, or None unless it makes exactly one torso call that can use a memo."""
    site = only_site(function, variables)
    if not isinstance(site, Site) or len(site.batches) > 1:
        return None
    return jax.device_put(np.zeros(native.load().memo_bytes(site.layout.native), np.uint8), may_alias=False)


def with_memo(
    function: Callable[[Any], jax.Array], variables: Any, memo: jax.Array, fresh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `function(variables)`, and the next call's memo. Call it under `jax.jit`, with `memo` donated.

    `fresh` must be true unless `memo` is from a call with the same variables.
    """

    def run(layout: calls.Layout, weights: calls.Weights, images: jax.Array) -> jax.Array:
        nonlocal memo
        features, memo = calls.act(layout, weights, images, memo, fresh)
        return features

    with torso.intercept(run):
        return function(variables), memo
