"""A gradient step in two halves: the first only reads the weights, and the second changes them.

The plain step is `jax.grad` and optax, and runs on any device. On the sparse path, the kernels take the step
instead wherever that gives the same result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from batch_rl.kernels import fused, paths
from batch_rl.kernels.site import Site


class Differentiated(NamedTuple):
    gradient: Any  # A tree like the variables, or a `fused.PartialGradient`. `descend` takes either.
    loss: jax.Array
    aux: Any  # The loss function's second result.
    why_unfused: str | None = None  # On the sparse path, the reason why the fused step cannot be used.


def differentiate(
    loss_fn: Callable[[Any], tuple[jax.Array, Any]], variables: Any, optimizer: optax.GradientTransformation
) -> Differentiated:
    """Works out the gradient of `loss_fn`, which may be traced twice."""
    site = fused.find_site(loss_fn, variables, optimizer) if paths.current_path() == "sparse" else None
    if isinstance(site, Site):
        return Differentiated(*fused.differentiate(loss_fn, variables, site))
    (loss, aux), gradient = jax.value_and_grad(loss_fn, has_aux=True)(variables)
    return Differentiated(gradient, loss, aux, why_unfused=site)


def no_idle_rows(gradient: Any, optimizer: Any) -> fused.IdleRows | None:
    """Returns the `idle` counts for a first call of `descend`, or None if the step cannot skip rows.

    Only the fused step skips rows (see `fused.IdleRows`), and weight decay changes every row at every step.
    """
    skips = isinstance(gradient, fused.PartialGradient) and not optimizer.weight_decay
    return fused.IdleRows.none_yet(gradient.site) if skips else None


def descend(
    gradient: Any,
    variables: Any,
    opt_state: optax.OptState,
    optimizer: optax.GradientTransformation,
    idle: fused.IdleRows | None = None,
) -> tuple[Any, optax.OptState, jax.Array, fused.IdleRows | None]:
    """Applies the gradient. Returns the new variables, the new optimiser state, a flag and the new `idle` counts.

    The flag is False if the fused step found a weight that is not finite. The plain step does not check.
    """
    if isinstance(gradient, fused.PartialGradient):
        return fused.descend(gradient, variables, opt_state, optimizer, idle)
    updates, opt_state = optimizer.update(gradient, opt_state, variables)
    return optax.apply_updates(variables, updates), opt_state, jnp.array(True), None
