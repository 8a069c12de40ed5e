"""The optimiser's settings, the optax transformation that they describe, and schedules for its learning rate."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from batch_rl.agents.parts import BelowOne, Count, Positive, Share, bindable
from batch_rl.errors import UserError
from batch_rl.kernels.fused import Fusable, Rule
from batch_rl.usercode.blame import blaming, defined_at, first_line

_ADAMW_DECAY = 1e-4  # optax's default.


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    name: Literal["adam", "adamw", "radam", "rmsprop"] = "rmsprop"
    learning_rate: Positive | Callable[[Any], Any] = 2.5e-4  # Or a function of the number of updates so far.
    eps: Positive = 1e-5
    beta1: BelowOne = 0.9  # This and beta2 belong to the three Adams, and the next four to RMSProp.
    beta2: BelowOne = 0.999
    decay: Share = 0.95
    momentum: float = 0.0
    centered: bool = True
    # The mean square's starting value: 1 in TensorFlow, and 0 in Dopamine's JAX agents.
    initial_scale: float = 1.0
    # Each update also shrinks every parameter by this times the rate. None is 1e-4 for AdamW, and otherwise 0.
    weight_decay: float | None = None
    # If the norm of the whole gradient exceeds this, the gradient is scaled down to this norm.
    max_grad_norm: Positive | None = None
    # A function that returns an optax transformation. It replaces all the settings above but `max_grad_norm`.
    factory: Callable[[], Any] | None = None

    def build(self) -> Any:
        """Returns an optax transformation, which is `Fusable` if the CPU kernels can take its step."""
        rule = self._from_factory() if self.factory else self._rule()
        if not self.max_grad_norm:
            return rule
        return optax.chain(optax.clip_by_global_norm(self.max_grad_norm), rule)

    def _from_factory(self) -> optax.GradientTransformation:
        rule: Any = self.factory
        if callable(rule):  # With `@f()`, gin has called it already.
            try:
                with blaming("Optimizer.factory"):
                    rule = rule()
            except TypeError as error:
                raise UserError(
                    f"Optimizer.factory{defined_at(rule)} is called with no arguments, so each needs a default "
                    f"or a gin binding ({first_line(error)})."
                ) from error
        if not (hasattr(rule, "init") and hasattr(rule, "update")):  # optax.MultiSteps has only these.
            raise UserError(
                f"Optimizer.factory{defined_at(self.factory)} must return an optax transformation, such as "
                f"optax.lion(1e-4). It returned {type(rule).__name__}."
            )
        return optax.GradientTransformation(rule.init, rule.update)

    def _rule(self) -> Any:
        rate, decay = self._checked_rate(), self.weight_decay
        if decay is None:
            decay = _ADAMW_DECAY if self.name == "adamw" else 0.0
        if self.name in ("adam", "adamw"):
            adam = functools.partial(optax.adamw, weight_decay=decay) if decay else optax.adam
            rule = adam(rate, self.beta1, self.beta2, self.eps)
            return Fusable(rule.init, rule.update, Rule.ADAM, rate, self.eps, self.beta1, self.beta2, decay)
        if self.name == "radam":
            rule = optax.radam(rate, self.beta1, self.beta2, self.eps)
        else:
            momentum = self.momentum or None  # optax would keep a trace even for a momentum of 0.
            rule = optax.rmsprop(
                rate, self.decay, self.eps, self.initial_scale, centered=self.centered, momentum=momentum
            )
            if not (momentum or decay):
                kind = Rule.CENTERED_RMSPROP if self.centered else Rule.RMSPROP
                return Fusable(rule.init, rule.update, kind, rate, self.eps, self.decay, self.decay)
        if not decay:
            return rule
        # The rule has applied the rate and the minus sign to its own step, and the decay needs them too.
        shrink = (lambda updates: -decay * rate(updates)) if callable(rate) else -decay * rate
        return optax.chain(rule, optax.add_decayed_weights(shrink))

    def _checked_rate(self) -> optax.ScalarOrSchedule:
        if not callable(rate := self.learning_rate):
            return rate
        brackets = "If it returns a schedule instead, bind it with brackets, as in @my_schedule()."
        try:
            with blaming("Optimizer.learning_rate"):
                scalar = jax.eval_shape(rate, jax.ShapeDtypeStruct((), jnp.int32)).shape == ()
        except UserError as error:
            raise UserError(f"{error}\nIt gets the number of updates. {brackets}") from error.__cause__
        except (TypeError, AttributeError):
            scalar = False
        if not scalar:
            raise UserError(
                f"Optimizer.learning_rate{defined_at(rate)} must map the number of updates to one number. {brackets}"
            )
        return rate


@bindable
def falling_rate(
    updates: jax.Array, first_rate: Positive = 4e-4, last_rate: Positive = 1e-4, num_updates: Count = 100_000
) -> jax.Array:
    """Moves geometrically from the first rate to the last over `num_updates` updates, and then stays there."""
    return first_rate * (last_rate / first_rate) ** jnp.minimum(1, updates / float(num_updates))


@bindable
def cosine_rate(
    updates: jax.Array, peak_rate: Positive = 2.5e-4, warmup_updates: int = 0, num_updates: Count = 100_000
) -> jax.Array:
    """Rises in a line to its peak over `warmup_updates`, and then falls to 0 along a cosine over `num_updates`."""
    end = warmup_updates + num_updates
    return jnp.asarray(optax.warmup_cosine_decay_schedule(0.0, peak_rate, warmup_updates, end)(updates))
