"""optax's Adam, AdamW and RMSProp, labelled with their settings so that a kernel can take the same step."""

from typing import Any

import jax.numpy as jnp
import optax

from batch_rl.kernels.calls import Rule, Settings


class Fusable(optax.GradientTransformation):
    """An optax optimiser whose step the kernels can take. The first entry of its state holds the moments."""

    rule: Rule
    settings: Settings  # All but the learning rate, which `settings_at` fills in.
    rate: optax.ScalarOrSchedule
    weight_decay: float = 0.0

    @property
    def moment_names(self) -> tuple[str, ...]:
        return ("nu",) if self.rule == Rule.RMSPROP else ("nu", "mu")

    def settings_at(self, state: Any) -> Settings:
        """Returns the settings for the step from the optax `state`, with its learning rate and bias corrections."""
        schedule_state = state[2 if self.weight_decay else 1]
        rate = self.rate(schedule_state.count) if callable(self.rate) else self.rate
        settings = self.settings._replace(rate=rate, shrink=rate * self.weight_decay)
        if self.rule != Rule.ADAM:
            return settings
        count = optax.safe_increment(state[0].count)
        return settings._replace(
            rate=settings.rate / (1 - jnp.power(settings.m_decay, count)),
            correction=1 / (1 - jnp.power(settings.v_decay, count)),
        )


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """Returns `optax.adam`, or `optax.adamw` if there is a weight decay. The kernels can fuse both."""
    if weight_decay:
        plain = optax.adamw(learning_rate, b1=b1, b2=b2, eps=eps, weight_decay=weight_decay)
    else:
        plain = optax.adam(learning_rate, b1=b1, b2=b2, eps=eps)
    labelled = _label(plain, Rule.ADAM, learning_rate, eps, b1, b2)
    labelled.weight_decay = weight_decay
    return labelled


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: float = 0.9,
    eps: float = 1e-8,
    centered: bool = False,
    initial_scale: float = 0.0,
    momentum: float | None = None,
) -> optax.GradientTransformation:
    """`optax.rmsprop`. The kernels can fuse it unless it has momentum.

    A momentum of 0, TensorFlow's way to say "none", is taken as None.
    """
    plain = optax.rmsprop(
        learning_rate,
        decay=decay,
        eps=eps,
        initial_scale=initial_scale,
        centered=centered,
        momentum=momentum or None,
    )
    if momentum:
        return plain
    return _label(
        plain, Rule.CENTERED_RMSPROP if centered else Rule.RMSPROP, learning_rate, eps, decay, decay
    )


def _label(
    plain: optax.GradientTransformation,
    rule: Rule,
    rate: optax.ScalarOrSchedule,
    eps: float,
    m_decay: float,
    v_decay: float,
) -> Fusable:
    labelled = Fusable(plain.init, plain.update)
    labelled.rule, labelled.rate = rule, rate
    # 1 - decay is taken in double precision, as in optax: float32 would be off by 1e-5 for 0.999.
    labelled.settings = Settings(
        eps=eps, m_decay=m_decay, m_gain=1 - m_decay, v_decay=v_decay, v_gain=1 - v_decay
    )
    return labelled
