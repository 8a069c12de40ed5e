"""Finds a function's calls of the torso, and checks that the fused step or a memo can take them over."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from batch_rl.kernels import calls, torso

NO_TORSO = "the network does not apply NatureTorso to uint8 frames"


class Site(NamedTuple):
    """Describes all the calls that a function makes of one torso."""

    indices: tuple[int, ...]  # The positions of the torso's weights among the leaves of the variables.
    layout: calls.Layout  # The layout of all the calls' images, taken as one batch.
    batches: tuple[int, ...]  # The batch size of each call.


def only_site(function: Callable[[Any], Any], variables: Any) -> Site | str:
    """Returns the torso calls if they are all of one torso, which takes its weights straight from `variables`.

    Otherwise returns the reason why not.
    """
    torsos: set[tuple[tuple[int, ...], calls.Layout]] = set()
    batches: list[int] = []

    def survey(variables: Any) -> Any:
        index_of = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves(variables))}

        def record(layout: calls.Layout, weights: calls.Weights, images: jax.Array) -> jax.Array:
            indices = tuple(index_of.get(id(x), -1) for x in jax.tree.leaves(weights))
            torsos.add((indices, layout._replace(batch=0)))
            batches.append(layout.batch)
            return torso.sparse_features(layout, weights, images)

        with torso.intercept(record):
            return function(variables)

    jaxpr = jax.make_jaxpr(survey)(variables)
    if not torsos:
        return NO_TORSO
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
    return Site(indices, layout._replace(batch=sum(batches)), tuple(batches))
