"""The fused gradient step, in which the torso's backward pass also applies the optimiser to the dense kernel.

`find_site` says whether a loss allows it. `differentiate` then computes the gradient as far back as the torso's
features, and changes nothing. `descent.py` runs the torso's backward pass and updates all the weights.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from batch_rl.kernels import calls, native, torso
from batch_rl.kernels.calls import Weights
from batch_rl.kernels.torso import Site, only_site

_LossFn = Callable[[Any], tuple[jax.Array, Any]]
_FEW_WEIGHTS = 200_000
# The unit of these costs is the time of one fused DQN update on a batch of 32. They are fitted to
# benchmarks/methods.py on two Zen 4 cores.
_TORSO_PASS = 0.3  # One forward or backward pass of the kernels, on a batch of 32.
_DENSE_GIGAFLOP, _CONVOLVING_GIGAFLOP = 0.67, 2.0  # A gigaflop in XLA, without and with convolutions.
_MILLION_WEIGHTS = 0.135  # Writing out the gradient of a million weights, and taking an optax step with it.


class Rule(enum.IntEnum):
    """The optimisers whose step the kernels can take. The numbers must match `Rule` in csrc/torso.h."""

    ADAM = 1
    RMSPROP = 2
    CENTERED_RMSPROP = 3


class Fusable(NamedTuple):
    """An optax optimiser, with the numbers that a kernel needs to take the same step.

    The first entry of its state holds the moments: `v`, the running mean of the gradient's square, and `m`, that of
    the gradient. All else in the state counts the steps.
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
    def _moment_names(self) -> tuple[str, ...]:
        return ("nu",) if self.rule == Rule.RMSPROP else ("nu", "mu")

    def moments(self, state: Any) -> list[Any]:
        """Returns `v`, and then `m` if the rule has one. Each is a tree like the variables."""
        return [getattr(state[0], name) for name in self._moment_names]

    def without_moments(self, state: Any) -> Any:
        """Returns as much of the state as `settings_at` reads."""
        return state[0]._replace(**dict.fromkeys(self._moment_names)), *state[1:]

    def settings_at(self, state: Any) -> jax.Array:
        """Returns the numbers for the step from the optax `state`, as `struct Settings` in csrc/torso.h."""
        schedule_state = state[2 if self.weight_decay else 1]
        rate = self.rate(schedule_state.count) if callable(self.rate) else self.rate
        shrink, correction = rate * self.weight_decay, jnp.float32(1)
        if self.rule == Rule.ADAM:
            count = optax.safe_increment(state[0].count)
            rate = rate / (1 - jnp.power(self.m_decay, count))
            correction = 1 / (1 - jnp.power(self.v_decay, count))
        # 1 - decay is taken in double precision, as in optax: float32 would be off by 1e-5 for 0.999.
        m_gain, v_gain = 1 - self.m_decay, 1 - self.v_decay
        numbers = rate, self.eps, correction, self.m_decay, m_gain, self.v_decay, v_gain, shrink
        return jnp.stack([jnp.asarray(number, jnp.float32) for number in numbers])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PartialGradient:
    """A gradient whose torso part is still to be computed, from `backward_inputs`."""

    leaves: list[Any]  # None where only the torso has a gradient.
    # The tape, the features, the loss's gradient at the features, the joined norms and the optimiser's settings.
    backward_inputs: tuple[jax.Array, ...]
    site: Site = field(metadata={"static": True})


def find_site(loss_fn: _LossFn, variables: Any, optimizer: Any) -> Site | str | None:
    """Returns the torso calls into which the optimiser can be fused, or the reason why there is none.

    It traces `loss_fn`. Off the sparse path it returns None.
    """
    site = only_site(loss_fn, variables) if calls.on_sparse_path() else None
    if isinstance(site, Site) and not isinstance(optimizer, Fusable):
        return "the optimiser is not plain Adam, AdamW or RMSProp, with no momentum and no clipping"
    if isinstance(site, Site) and any(x.dtype != jnp.float32 for x in jax.tree.leaves(variables["params"])):
        return "the network has parameters that are not float32"
    return site


def differentiate(
    loss_fn: _LossFn, variables: Any, site: Site, settings: jax.Array
) -> tuple[tuple[jax.Array, Any], PartialGradient]:
    """Returns `loss_fn`'s two results and its gradient, arranged as `jax.value_and_grad` arranges them.

    `settings` are from `Fusable.settings_at`.
    """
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
    weights = Weights.from_leaves([jax.tree.leaves(variables)[index] for index in site.indices])
    if single:
        features, tape = recorded[0]
    else:  # The step needs one tape for all the images. That costs less than a gradient for each call would.
        features, tape = calls.forward(site.layout, weights, jnp.concatenate(recorded), keep_tape=True)
    leaves = jax.tree.leaves(gradients)
    for index in set(site.indices) - set(site.shared):
        leaves[index] = None  # Autodiff did not see the torso, so these are zeros.
    inputs = tape, features, jnp.concatenate(cotangents), weights.joined_norms(), settings
    return (loss, aux), PartialGradient(leaves, inputs, site)


def is_light(gradient: Any) -> bool:
    """Whether the fused step leaves XLA too little work to share among threads, given the shapes of a gradient."""
    return (
        isinstance(gradient, PartialGradient)
        and sum(x.size for x in gradient.leaves if x is not None) < _FEW_WEIGHTS
    )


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
