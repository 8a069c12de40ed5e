"""The optimiser's settings, and the optax transformation that they describe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from batch_rl.agents.ranges import BelowOne, Positive, Share
from batch_rl.errors import UserError
from batch_rl.kernels.optimizers import adam, rmsprop
from batch_rl.usercode.blame import blaming, defined_at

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

    def build(self) -> optax.GradientTransformation:
        rule = self._from_factory() if self.factory else self._rule()
        return (
            optax.chain(optax.clip_by_global_norm(self.max_grad_norm), rule) if self.max_grad_norm else rule
        )

    def _from_factory(self) -> optax.GradientTransformation:
        rule: Any = self.factory
        if callable(rule):  # With `@f()`, gin has called it already.
            try:
                with blaming("Optimizer.factory"):
                    rule = rule()
            except TypeError as error:
                raise UserError(
                    f"Optimizer.factory{defined_at(rule)} is called with no arguments, so each needs a default "
                    f"or a gin binding ({str(error).splitlines()[0]})."
                ) from error
        if not (hasattr(rule, "init") and hasattr(rule, "update")):  # optax.MultiSteps has only these.
            raise UserError(
                f"Optimizer.factory{defined_at(self.factory)} must return an optax transformation, such as "
                f"optax.lion(1e-4). It returned {type(rule).__name__}."
            )
        return optax.GradientTransformation(rule.init, rule.update)

    def _rule(self) -> optax.GradientTransformation:
        rate, decay = self._checked_rate(), self.weight_decay
        if decay is None:
            decay = _ADAMW_DECAY if self.name == "adamw" else 0.0
        if self.name in ("adam", "adamw"):
            return adam(rate, self.beta1, self.beta2, self.eps, decay)
        if self.name == "radam":
            rule = optax.radam(rate, self.beta1, self.beta2, self.eps)
        else:
            rule = rmsprop(rate, self.decay, self.eps, self.centered, self.initial_scale, self.momentum)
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
