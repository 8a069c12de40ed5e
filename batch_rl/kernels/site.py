"""Finds where a function calls the torso, so that the kernels can keep something from that call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from batch_rl.kernels import calls, torso

NO_TORSO = "the network does not apply NatureTorso to uint8 frames"


class Site(NamedTuple):
    """The one torso call of a function."""

    indices: tuple[int, ...]  # of its weights among the leaves of the variables
    layout: calls.Layout


def only_site(function: Callable[[Any], Any], variables: Any) -> Site | str:
    """Returns the torso call if there is exactly one and it takes its weights straight from `variables`.

    Otherwise returns the reason why not.
    """
    sites: list[Site] = []

    def survey(variables: Any) -> Any:
        index_of = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves(variables))}

        def record(layout: calls.Layout, weights: calls.Weights, images: jax.Array) -> jax.Array:
            indices = tuple(index_of.get(id(x), -1) for x in jax.tree.leaves(weights))
            sites.append(Site(indices, layout))
            return torso.sparse_features(layout, weights, images)

        with torso.intercept(record):
            return function(variables)

    jaxpr = jax.make_jaxpr(survey)(variables)
    if not sites:
        return NO_TORSO
    if len(sites) > 1:
        return "NatureTorso is applied more than once"
    if -1 in (site := sites[0]).indices:
        return "NatureTorso's weights are changed before they are applied"
    kernel = jaxpr.jaxpr.invars[site.indices[calls.DENSE_KERNEL]]
    # A weight penalty adds a second user. Under scan or jit the user is another primitive, and
    # under vmap it has another shape: what the kernels keep could not leave those.
    users = [equation for equation in jaxpr.eqns if any(var is kernel for var in equation.invars)]
    direct = (
        len(users) == 1
        and users[0].primitive.name.startswith("custom_vjp_call")
        and users[0].outvars[0].aval.shape == (site.layout.batch, calls.FEATURES)
    )
    return site if direct else "NatureTorso's dense weights are read elsewhere, or under jit, scan or vmap"
