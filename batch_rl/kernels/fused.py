"""A gradient step in two halves, in which the torso's backward pass also takes the optimiser's step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from batch_rl.kernels import calls, torso
from batch_rl.kernels.calls import Weights
from batch_rl.kernels.optimizers import Fusable

_LossFn = Callable[[Any], tuple[jax.Array, Any]]

_DENSE_KERNEL, _DENSE_BIAS = 3, 7  # among the leaves of Weights


class Site(NamedTuple):
    """The one torso call of a loss."""

    indices: tuple[int, ...]  # of its weights among the leaves of the variables
    image_shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IdleRows:
    """Counts the steps in which each row of the dense kernel had no gradient, and was skipped.

    Such a step would have changed only the row's moments. Those are out of date until `catch_up`.
    """

    counts: jax.Array  # csrc/torso.h says what they mean
    leaf: int = field(metadata={"static": True})  # the dense kernel's index among the variables

    @classmethod
    def none_yet(cls, site: Site) -> "IdleRows":
        rows, _ = calls.kernel_shapes(*site.image_shape[1:])[_DENSE_KERNEL]
        return cls(jnp.zeros(rows, jnp.uint8), site.indices[_DENSE_KERNEL])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PartialGradient:
    """A gradient whose torso part is still to be computed, from `backward_inputs`."""

    leaves: list[jax.Array | None]
    backward_inputs: tuple[jax.Array, ...]  # the features, the tape and the features' cotangent
    site: Site = field(metadata={"static": True})


def find_site(loss_fn: _LossFn, variables: Any, optimizer: optax.GradientTransformation) -> Site | str:
    """Returns the torso call into which the optimiser can be fused, or the reason why there is none."""
    sites: list[Site] = []

    def survey(variables: Any) -> tuple[jax.Array, Any]:
        index_of = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves(variables))}

        def record(weights: Weights, images: jax.Array) -> jax.Array:
            indices = tuple(index_of.get(id(x), -1) for x in jax.tree.leaves(weights))
            sites.append(Site(indices, images.shape))
            return torso.sparse_features(weights, images)

        with torso.intercept(record):
            return loss_fn(variables)

    jaxpr = jax.make_jaxpr(survey)(variables)
    if not sites:
        return "the network does not apply NatureTorso to uint8 frames"
    if not isinstance(optimizer, Fusable):
        return "the optimiser is not Adam or RMSProp with a constant rate and no momentum"
    if len(sites) > 1:
        return "NatureTorso is applied more than once"
    if -1 in (site := sites[0]).indices:
        return "NatureTorso's weights are changed before they are applied"
    kernel = jaxpr.jaxpr.invars[site.indices[_DENSE_KERNEL]]
    # A weight penalty adds a second user. Under scan or jit the user is another primitive, and
    # under vmap it has another shape: the tape could not leave those.
    users = [equation for equation in jaxpr.eqns if any(var is kernel for var in equation.invars)]
    direct = (
        len(users) == 1
        and users[0].primitive.name.startswith("custom_vjp_call")
        and users[0].outvars[0].aval.shape == (site.image_shape[0], calls.FEATURES)
    )
    return site if direct else "NatureTorso's dense weights are read elsewhere, or under jit, scan or vmap"


def differentiate(loss_fn: _LossFn, variables: Any, site: Site) -> tuple[PartialGradient, jax.Array, Any]:
    """Differentiates as far as the torso's features. Also returns the two results of `loss_fn`."""

    def probed_loss(variables: Any, probe: jax.Array) -> tuple[jax.Array, Any]:
        """Hides the torso from autodiff. The gradient of `probe` is the features' cotangent."""
        recorded = []

        def run(weights: Weights, images: jax.Array) -> jax.Array:
            weights = jax.lax.stop_gradient(weights)
            features, tape = calls.forward(weights, images, keep_tape=True)
            recorded.append((features, tape))
            return features + probe

        with torso.intercept(run):
            loss, aux = loss_fn(variables)
        return loss, (aux, *recorded)

    probe = jnp.zeros((site.image_shape[0], calls.FEATURES), jnp.float32)
    with_gradients = jax.value_and_grad(probed_loss, argnums=(0, 1), has_aux=True)
    (loss, (aux, (features, tape))), (gradients, cotangent) = with_gradients(variables, probe)
    leaves = jax.tree.leaves(gradients)
    leaves[site.indices[_DENSE_KERNEL]] = None  # 16 MB of zeros
    return PartialGradient(leaves, (features, tape, cotangent), site), loss, aux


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
    parameters, structure = jax.tree.flatten(variables)
    own = tuple(parameters[index] for index in site.indices)
    weights = Weights(own[: _DENSE_KERNEL + 1], own[_DENSE_KERNEL + 1 :])
    features, tape, cotangent = gradient.backward_inputs
    dense = site.indices[_DENSE_KERNEL]
    moments = _moments(opt_state, optimizer, dense)
    step = calls.Step(
        optimizer.rule, optimizer.settings_at(opt_state), moments, idle.counts if idle else None
    )
    results, moments, counts = calls.backward(weights, site.image_shape, features, tape, cotangent, step)
    torso_results = jax.tree.leaves(results)

    # optax steps the whole tree. XLA drops its work on the dense kernel, which is replaced below.
    leaves: list[Any] = list(gradient.leaves)
    for index, result in zip(site.indices, torso_results, strict=True):
        leaves[index] = jnp.zeros_like(result) if index == dense else leaves[index] + result
    updates, opt_state = optimizer.update(jax.tree.unflatten(structure, leaves), opt_state, variables)
    variables = _with_leaf(optax.apply_updates(variables, updates), dense, torso_results[_DENSE_KERNEL])
    # The forward pass skips weights that meet only zeros; this is how a non-finite one is reported.
    finite = ~jnp.isnan(torso_results[_DENSE_BIAS][0])
    return (
        variables,
        _with_moments(opt_state, optimizer, dense, moments),
        finite,
        idle and IdleRows(counts, dense),
    )


def catch_up(opt_state: Any, optimizer: optax.GradientTransformation, idle: IdleRows) -> Any:
    """Returns the state, to the bit, that the optimiser would have if no row had been skipped."""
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
