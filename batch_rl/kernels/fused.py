"""The fused gradient step, in which the torso's backward pass also applies the optimiser to the dense kernel.

`find_site` says whether a loss allows it. `differentiate` then computes the gradient as far back as the torso's
features, and changes nothing. `descend` runs the torso's backward pass and updates all the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax

from batch_rl.kernels import calls, torso
from batch_rl.kernels.calls import DENSE_BIAS, DENSE_KERNEL, Weights
from batch_rl.kernels.optimizers import Fusable
from batch_rl.kernels.site import Site, only_site

_LossFn = Callable[[Any], tuple[jax.Array, Any]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IdleRows:
    """Counts the steps in which each row of the dense kernel had no gradient, and was skipped.

    A skipped step would have changed only the row's optimiser moments, which stay out of date until `catch_up`.
    """

    counts: jax.Array  # (rows,) uint8. csrc/torso.h gives the encoding, at kBusy.
    leaf: int = field(metadata={"static": True})  # The dense kernel's index among the variables' leaves.

    @classmethod
    def none_yet(cls, site: Site) -> "IdleRows":
        rows, _ = site.layout.kernel_shapes[DENSE_KERNEL]
        return cls(jnp.zeros(rows, jnp.uint8), site.indices[DENSE_KERNEL])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PartialGradient:
    """A gradient whose torso part is still to be computed, from `backward_inputs`."""

    leaves: list[jax.Array | None]
    backward_inputs: tuple[jax.Array, ...]  # The features, the tape and the loss's gradient at the features.
    site: Site = field(metadata={"static": True})


def find_site(loss_fn: _LossFn, variables: Any, optimizer: optax.GradientTransformation) -> Site | str:
    """Returns the torso calls into which the optimiser can be fused, or the reason why there is none."""
    site = only_site(loss_fn, variables)
    if isinstance(site, Site) and not isinstance(optimizer, Fusable):
        return "the optimiser is not plain Adam, AdamW or RMSProp, with no momentum and no clipping"
    return site


def differentiate(loss_fn: _LossFn, variables: Any, site: Site) -> tuple[PartialGradient, jax.Array, Any]:
    """Differentiates `loss_fn` back to the torso's features. Returns that gradient, and `loss_fn`'s two results."""
    single = len(site.batches) == 1

    def probed_loss(variables: Any, probes: list[jax.Array]) -> tuple[jax.Array, Any]:
        """Computes the loss with the torso hidden from autodiff.

        A *probe* is an array of zeros that is added to one torso call's features. The gradient with respect to
        the probe is therefore the gradient at those features, which the backward pass starts from.
        """
        recorded: list[Any] = []

        def run(layout: calls.Layout, weights: Weights, images: jax.Array) -> jax.Array:
            weights = jax.lax.stop_gradient(weights)
            features, tape = calls.forward(layout, weights, images, keep_tape=single)
            recorded.append((features, tape) if single else images)
            return features + probes[len(recorded) - 1]

        with torso.intercept(run):
            loss, aux = loss_fn(variables)
        return loss, (aux, recorded)

    probes = [jnp.zeros((batch, calls.FEATURES), jnp.float32) for batch in site.batches]
    with_gradients = jax.value_and_grad(probed_loss, argnums=(0, 1), has_aux=True)
    (loss, (aux, recorded)), (gradients, cotangents) = with_gradients(variables, probes)
    if single:
        features, tape = recorded[0]
    else:  # The step needs one tape for all the images. That costs less than a gradient for each call would.
        weights = _torso_weights(variables, site)
        features, tape = calls.forward(site.layout, weights, jnp.concatenate(recorded), keep_tape=True)
    leaves = jax.tree.leaves(gradients)
    leaves[site.indices[DENSE_KERNEL]] = None  # Autodiff did not see the torso, so this is 16 MB of zeros.
    return PartialGradient(leaves, (features, tape, jnp.concatenate(cotangents)), site), loss, aux


def _torso_weights(variables: Any, site: Site) -> Weights:
    leaves = jax.tree.leaves(variables)
    return Weights.from_leaves([leaves[index] for index in site.indices])


def descend(
    gradient: PartialGradient,
    variables: Any,
    opt_state: Any,
    optimizer: optax.GradientTransformation,
    idle: IdleRows | None,
) -> tuple[Any, Any, jax.Array, IdleRows | None]:
    """Finishes the gradient and takes the step. Rows are skipped only if `idle` is there to count them.

    Returns the variables, the optimiser's state, whether the dense kernel is still finite, and `idle`.
    Call it under `jax.jit` with `variables` and `opt_state` donated, or XLA copies the dense kernel
    and its moments first.
    """
    assert isinstance(optimizer, Fusable)
    site = gradient.site
    structure, weights = jax.tree.structure(variables), _torso_weights(variables, site)
    features, tape, cotangent = gradient.backward_inputs
    dense = site.indices[DENSE_KERNEL]
    moments = _moments(opt_state, optimizer, dense)
    step = calls.Step(
        optimizer.rule, optimizer.settings_at(opt_state), moments, idle.counts if idle else None
    )
    results, moments, counts = calls.backward(site.layout, weights, features, tape, cotangent, step)
    torso_results = jax.tree.leaves(results)

    # optax steps the whole tree. XLA drops its work on the dense kernel, which is replaced below.
    leaves: list[Any] = list(gradient.leaves)
    for index, result in zip(site.indices, torso_results, strict=True):
        leaves[index] = jnp.zeros_like(result) if index == dense else leaves[index] + result
    updates, opt_state = optimizer.update(jax.tree.unflatten(structure, leaves), opt_state, variables)
    variables = _with_leaf(optax.apply_updates(variables, updates), dense, torso_results[DENSE_KERNEL])
    # The forward pass skips weights that meet only zeros; this is how a non-finite one is reported.
    finite = ~jnp.isnan(torso_results[DENSE_BIAS][0])
    return (
        variables,
        _with_moments(opt_state, optimizer, dense, moments),
        finite,
        idle and IdleRows(counts, dense),
    )


def catch_up(opt_state: Any, optimizer: optax.GradientTransformation, idle: IdleRows) -> Any:
    """Returns the optimiser's state exactly as it would be if no row had been skipped."""
    assert isinstance(optimizer, Fusable)
    decays = optimizer.settings.v_decay, optimizer.settings.m_decay
    moments = zip(_moments(opt_state, optimizer, idle.leaf), decays, strict=False)
    return _with_moments(
        opt_state, optimizer, idle.leaf, [calls.catch_up(*pair, idle.counts) for pair in moments]
    )


def _moments(opt_state: Any, optimizer: Fusable, leaf: int) -> tuple[jax.Array, ...]:
    return tuple(jax.tree.leaves(getattr(opt_state[0], name))[leaf] for name in optimizer.moment_names)


def _with_moments(opt_state: Any, optimizer: Fusable, leaf: int, moments: Sequence[jax.Array]) -> Any:
    changes = {
        name: _with_leaf(getattr(opt_state[0], name), leaf, moment)
        for name, moment in zip(optimizer.moment_names, moments, strict=True)
    }
    return (opt_state[0]._replace(**changes), *opt_state[1:])


def _with_leaf(tree: Any, index: int, leaf: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    leaves[index] = leaf
    return jax.tree.unflatten(structure, leaves)
