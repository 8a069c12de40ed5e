"""optax's Adam and RMSProp, labelled with their settings so that a kernel can take the same step."""

import optax


class Adam(optax.GradientTransformation):
    """`optax.adam`, with the settings that it was built from."""

    learning_rate: float
    b1: float
    b2: float
    eps: float


class RMSProp(optax.GradientTransformation):
    """`optax.rmsprop` without momentum, with the settings that it was built from."""

    learning_rate: float
    decay: float
    eps: float
    centered: bool


def adam(
    learning_rate: optax.ScalarOrSchedule, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
    """`optax.adam`. `descend` fuses it into the kernels unless the rate is a schedule."""
    plain = optax.adam(learning_rate, b1=b1, b2=b2, eps=eps)
    if not isinstance(learning_rate, int | float):
        return plain
    labelled = Adam(plain.init, plain.update)
    labelled.learning_rate, labelled.b1, labelled.b2, labelled.eps = learning_rate, b1, b2, eps
    return labelled


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: float = 0.9,
    eps: float = 1e-8,
    centered: bool = False,
    initial_scale: float = 0.0,
    momentum: float | None = None,
) -> optax.GradientTransformation:
    """`optax.rmsprop`. `descend` fuses it into the kernels unless it has momentum or a schedule.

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
    if momentum or not isinstance(learning_rate, int | float):
        return plain
    labelled = RMSProp(plain.init, plain.update)
    labelled.learning_rate, labelled.decay, labelled.eps = learning_rate, decay, eps
    labelled.centered = centered
    return labelled
