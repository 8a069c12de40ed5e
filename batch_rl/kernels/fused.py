"""The fused gradient step, in which the torso's backward pass also applies the optimiser to the dense kernel.

`find_site` says whether a loss allows it. `differentiate` then computes the gradient as far back as the torso's
features, and changes nothing. `descend` runs the torso's backward pass and updates all the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from batch_rl.kernels import calls, native, torso
from batch_rl.kernels.calls import DENSE_BIAS, DENSE_KERNEL, Rule, Weights
from batch_rl.kernels.torso import Site, only_site

_LossFn = Callable[[Any], tuple[jax.Array, Any]]
_FEW_WEIGHTS = 200_000
# The unit of these costs is the time of one fused DQN update on a batch of 32. They are fitted to
# benchmarks/methods.py on two Zen 4 cores.
_TORSO_PASS = 0.3  # One forward or backward pass of the kernels, on a batch of 32.
_DENSE_GIGAFLOP, _CONVOLVING_GIGAFLOP = 0.67, 2.0  # A gigaflop in XLA, without and with convolutions.
_MILLION_WEIGHTS = 0.135  # Writing out the gradient of a million weights, and taking an optax step with it.


class Fusable(NamedTuple):
    """An optax optimiser, with the numbers that a kernel needs to take the same step.

    The first entry of its state holds the moments. `m_decay` and `v_decay` are as in `calls.Settings`.
    """

    init: Callable[..., Any]
    update: Callable[..., Any]
    rule: Rule
    rate: optax.ScalarOrSchedule
    eps: float
    m_decay: float
    v_decay: float
    weight_decay: float = 0.0

    @property
    def moment_names(self) -> tuple[str, ...]:
        return ("nu",) if self.rule == Rule.RMSPROP else ("nu", "mu")

    def settings_at(self, state: Any) -> calls.Settings:
        """Returns the settings for the step from the optax `state`, with its learning rate and bias corrections."""
        schedule_state = state[2 if self.weight_decay else 1]
        rate = self.rate(schedule_state.count) if callable(self.rate) else self.rate
        shrink, correction = rate * self.weight_decay, jnp.float32(1)
        if self.rule == Rule.ADAM:
            count = optax.safe_increment(state[0].count)
            rate = rate / (1 - jnp.power(self.m_decay, count))
            correction = 1 / (1 - jnp.power(self.v_decay, count))
        # 1 - decay is taken in double precision, as in optax: float32 would be off by 1e-5 for 0.999.
        m_gain, v_gain = 1 - self.m_decay, 1 - self.v_decay
        return calls.Settings(rate, self.eps, correction, self.m_decay, m_gain, self.v_decay, v_gain, shrink)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IdleRows:
    """Counts the steps in which each row of the dense kernel had no gradient, and was skipped.

    A skipped step would have changed only the row's optimiser moments, which stay out of date until `catch_up`.
    """

    counts: jax.Array  # (rows,) uint8. csrc/torso.h gives the encoding, at kBusy.
    leaf: int = field(metadata={"static": True})  # The dense kernel's index among the variables' leaves.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PartialGradient:
    """A gradient whose torso part is still to be computed, from `backward_inputs`."""

    leaves: list[jax.Array | None]
    backward_inputs: tuple[jax.Array, ...]  # The features, the tape and the loss's gradient at the features.
    site: Site = field(metadata={"static": True})


def find_site(loss_fn: _LossFn, variables: Any, optimizer: Any) -> Site | str | None:
    """Returns the torso calls into which the optimiser can be fused, or the reason why there is none.

    It traces `loss_fn`. Off the sparse path it returns None.
    """
    site = only_site(loss_fn, variables) if calls.on_sparse_path() else None
    if isinstance(site, Site) and not isinstance(optimizer, Fusable):
        return "the optimiser is not plain Adam, AdamW or RMSProp, with no momentum and no clipping"
    return site


def differentiate(loss_fn: _LossFn, variables: Any, site: Site) -> tuple[tuple[jax.Array, Any], Any]:
    """Returns `loss_fn`'s two results and a `PartialGradient`, arranged as `jax.value_and_grad` arranges them."""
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
            recorded.append((features, tape) if single else layout.planes_of(images))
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
    for index in set(site.indices) - set(site.shared):
        leaves[index] = None  # Autodiff did not see the torso, so these are zeros.
    return (loss, aux), PartialGradient(leaves, (features, tape, jnp.concatenate(cotangents)), site)


def is_light(gradient: Any) -> bool:
    """Whether the fused step leaves XLA too little work to share among threads, given the shapes of a gradient."""
    return (
        isinstance(gradient, PartialGradient)
        and sum(x.size for x in gradient.leaves if x is not None) < _FEW_WEIGHTS
    )


def _torso_weights(variables: Any, site: Site) -> Weights:
    leaves = jax.tree.leaves(variables)
    return Weights.from_leaves([leaves[index] for index in site.indices])


def no_idle_rows(gradient: Any, optimizer: Any) -> IdleRows | None:
    """Returns the `idle` counts for a first call of `descend`, or None if this step cannot skip rows."""
    if not isinstance(gradient, PartialGradient) or optimizer.weight_decay:  # That changes every row.
        return None
    rows, _ = gradient.site.layout.kernel_shapes[DENSE_KERNEL]
    return IdleRows(jnp.zeros(rows, jnp.uint8), gradient.site.indices[DENSE_KERNEL])


def descend(
    gradient: PartialGradient,
    variables: Any,
    opt_state: Any,
    optimizer: Fusable,
    idle: IdleRows | None,
    threads: int | None = None,
) -> tuple[Any, Any, jax.Array, IdleRows | None]:
    """Finishes the gradient and takes the step. Rows are skipped only if `idle` is there to count them.

    Returns the variables, the optimiser's state, whether the dense kernel is still finite, and `idle`.
    Call it under `jax.jit` with `variables` and `opt_state` donated, or XLA copies the dense kernel
    and its moments first.
    """
    site = gradient.site
    structure, weights = jax.tree.structure(variables), _torso_weights(variables, site)
    features, tape, cotangent = gradient.backward_inputs
    dense = site.indices[DENSE_KERNEL]
    moments = _moments(opt_state, optimizer, dense)
    counts = idle.counts if idle else None
    step = calls.Step(optimizer.rule, optimizer.settings_at(opt_state), moments, counts)
    with calls.use_path("sparse", threads):
        results, moments, counts = calls.backward(site.layout, weights, features, tape, cotangent, step)
    torso_results = jax.tree.leaves(results)

    # optax steps the whole tree. XLA drops its work on the dense kernel, which is replaced below.
    leaves: list[Any] = list(gradient.leaves)
    for index, result in zip(site.indices, torso_results, strict=True):
        leaves[index] = leaves[index] + result if index in site.shared else result
    leaves[dense] = jnp.zeros_like(leaves[dense])
    updates, opt_state = optimizer.update(jax.tree.unflatten(structure, leaves), opt_state, variables)
    variables = _with_leaf(optax.apply_updates(variables, updates), dense, torso_results[DENSE_KERNEL])
    opt_state = _with_moments(opt_state, optimizer, dense, moments)
    # The forward pass skips weights that meet only zeros; this is how a non-finite one is reported.
    finite = ~jnp.isnan(torso_results[DENSE_BIAS][0])
    return variables, opt_state, finite, idle and IdleRows(counts, dense)


def catch_up(opt_state: Any, optimizer: Fusable, idle: IdleRows) -> Any:
    """Returns the optimiser's state exactly as it would be if no row had been skipped."""
    decays = optimizer.v_decay, optimizer.m_decay
    stale = zip(_moments(opt_state, optimizer, idle.leaf), decays, strict=False)
    moments = [calls.catch_up(moment, decay, idle.counts) for moment, decay in stale]
    return _with_moments(opt_state, optimizer, idle.leaf, moments)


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


def cost_of_doing_without(prepare: jax.stages.Traced, weights: Any, batch_size: int) -> str:
    """Returns a sentence on how much longer an update takes than DQN's fused update on a batch of the same size.

    `prepare` is a trace of the half of an update that computes the gradient.
    """
    lowered, batches = prepare.lower(), batch_size / 32
    text = lowered.as_text()
    passes = sum(text.count(f"@{name}(") for name in (native.FORWARD, native.BACKWARD))
    gigaflops = max(0, (lowered.cost_analysis() or {}).get("flops", 0)) / 1e9
    xla = gigaflops * (_CONVOLVING_GIGAFLOP if "stablehlo.convolution" in text else _DENSE_GIGAFLOP)
    step = sum(leaf.size for leaf in jax.tree.leaves(weights)) / 1e6 * _MILLION_WEIGHTS
    ratio = passes * _TORSO_PASS + (xla + step) / batches
    if ratio < 1.25:
        return "An update should take no longer than DQN's all the same."
    rough = f"{round(ratio * 2) / 2:g}" if ratio < 3 else f"{float(f'{ratio:.1g}'):,.0f}"
    return f"An update takes an estimated {rough} times as long as DQN's."
