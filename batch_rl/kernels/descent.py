"""One gradient step, with the optimiser fused into the torso's backward pass where that is valid."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from batch_rl.kernels import calls, paths, torso
from batch_rl.kernels.calls import Weights
from batch_rl.kernels.optimizers import Fusable

Variables = TypeVar("Variables")
Aux = TypeVar("Aux")
_LossFn = Callable[[Any], tuple[jax.Array, Any]]

_DENSE_KERNEL, _DENSE_BIAS = 3, 7  # among the leaves of Weights


class _Site(NamedTuple):
    """The one torso call of a loss."""

    indices: list[int]  # of its weights among the leaves of the variables
    image_shape: tuple[int, ...]


def descend(
    loss_fn: Callable[[Variables], tuple[jax.Array, Aux]],
    variables: Variables,
    opt_state: optax.OptState,
    optimizer: optax.GradientTransformation,
) -> tuple[Variables, optax.OptState, jax.Array, Aux]:
    """Returns the new variables and optimiser state, and the (loss, aux) of the old variables.

    Call it under `jax.jit` with `variables` and `opt_state` donated, or XLA copies the dense kernel
    and its moments first. `loss_fn` may be traced twice.
    """
    sparse = paths.current_path() == "sparse"
    if sparse and isinstance(optimizer, Fusable) and (site := _find_site(loss_fn, variables)):
        return _descend_fused(loss_fn, variables, opt_state, optimizer, site)
    (loss, aux), gradients = jax.value_and_grad(loss_fn, has_aux=True)(variables)
    updates, opt_state = optimizer.update(gradients, opt_state, variables)
    return optax.apply_updates(variables, updates), opt_state, loss, aux


def _find_site(loss_fn: _LossFn, variables: Any) -> _Site | None:
    """Returns the torso call if there is just one, and it gives the dense kernel's whole gradient."""
    sites: list[_Site] = []

    def survey(variables: Any) -> tuple[jax.Array, Any]:
        index_of = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves(variables))}

        def record(weights: Weights, images: jax.Array) -> jax.Array:
            sites.append(_Site([index_of.get(id(x), -1) for x in jax.tree.leaves(weights)], images.shape))
            return torso.sparse_features(weights, images)

        with torso.intercept(record):
            return loss_fn(variables)

    jaxpr = jax.make_jaxpr(survey)(variables)
    if len(sites) != 1 or -1 in sites[0].indices:
        return None
    site = sites[0]
    kernel = jaxpr.jaxpr.invars[site.indices[_DENSE_KERNEL]]
    # A weight penalty adds a second user. Under scan or jit the user is another primitive, and
    # under vmap it has another shape: the tape could not leave those.
    users = [equation for equation in jaxpr.eqns if any(var is kernel for var in equation.invars)]
    direct = (
        len(users) == 1
        and users[0].primitive.name.startswith("custom_vjp_call")
        and users[0].outvars[0].aval.shape == (site.image_shape[0], calls.FEATURES)
    )
    return site if direct else None


def _descend_fused(
    loss_fn: _LossFn, variables: Any, opt_state: Any, optimizer: Fusable, site: _Site
) -> tuple[Any, Any, jax.Array, Any]:
    def probed_loss(variables: Any, probe: jax.Array) -> tuple[jax.Array, Any]:
        """Hides the torso from autodiff. The gradient of `probe` is the features' cotangent."""
        recorded = []

        def run(weights: Weights, images: jax.Array) -> jax.Array:
            weights = jax.lax.stop_gradient(weights)
            features, tape = calls.forward(weights, images, keep_tape=True)
            recorded.append((weights, features, tape))
            return features + probe

        with torso.intercept(run):
            loss, aux = loss_fn(variables)
        return loss, (aux, *recorded)

    probe = jnp.zeros((site.image_shape[0], calls.FEATURES), jnp.float32)
    differentiate = jax.value_and_grad(probed_loss, argnums=(0, 1), has_aux=True)
    (loss, (aux, (weights, features, tape))), (gradients, cotangent) = differentiate(variables, probe)

    dense = site.indices[_DENSE_KERNEL]
    moments = tuple(jax.tree.leaves(getattr(opt_state[0], name))[dense] for name in optimizer.moment_names)
    step = calls.Step(optimizer.rule, optimizer.settings_at(opt_state), moments)
    results, moments = calls.backward(weights, site.image_shape, features, tape, cotangent, step)
    torso_results = jax.tree.leaves(results)

    # optax steps the whole tree. XLA drops its work on the dense kernel, which is replaced below.
    leaves, structure = jax.tree.flatten(gradients)
    for index, gradient in zip(site.indices, torso_results, strict=True):
        if index != dense:
            leaves[index] += gradient
    updates, opt_state = optimizer.update(jax.tree.unflatten(structure, leaves), opt_state, variables)
    variables = _with_leaf(optax.apply_updates(variables, updates), dense, torso_results[_DENSE_KERNEL])
    new_moments = {
        name: _with_leaf(getattr(opt_state[0], name), dense, moment)
        for name, moment in zip(optimizer.moment_names, moments, strict=True)
    }
    # The forward pass skips weights that meet only zeros; this is how a non-finite one is reported.
    loss = jnp.where(jnp.isnan(torso_results[_DENSE_BIAS][0]), jnp.nan, loss)
    return variables, (opt_state[0]._replace(**new_moments), *opt_state[1:]), loss, aux


def _with_leaf(tree: Any, index: int, leaf: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    leaves[index] = leaf
    return jax.tree.unflatten(structure, leaves)
