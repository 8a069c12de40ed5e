"""The data that passes between networks, losses and the learner.

In shapes, B is the batch size, A the number of actions, and N the number of states that are acted in at once.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from batch_rl.errors import UserError
from batch_rl.system.arrays import Array


class NetworkOutput(NamedTuple):
    """What a network returns. It fills in only the fields that acting and its loss need.

    A plain (B, A) array stands for `NetworkOutput(q_values=array)`. Acting needs `q_values` or `scores`.
    """

    q_values: Any = None  # (B, A)
    heads: Any = None  # (B, A, K): ensemble members, quantiles, or logits over atoms.
    logits: Any = None  # (B, A): a model of the behaviour policy.
    scores: Any = None  # (B, A): what acting maximises, if that is not q_values.
    extras: Any = None  # Any other arrays that the loss needs.
    features: Any = None  # (B, F): the torso's output, which the head reads.

    @property
    def preferences(self) -> jax.Array:
        """The (B, A) numbers that the greedy action maximises: `scores` if given, and otherwise `q_values`."""
        return self.q_values if self.scores is None else self.scores


class LossInputs(NamedTuple):
    """What a loss receives: a batch of B transitions, and the networks' outputs on it.

    Gradients flow only through `online` and `apply`. Outputs that the loss does not read are never computed.

    Example:
        def squared_loss(inputs: LossInputs) -> jax.Array:
            target = inputs.reward + inputs.discount * inputs.next_target.q_values.max(axis=1)
            return (target - select(inputs.online.q_values, inputs.action)) ** 2
    """

    online: NetworkOutput  # The online network at the state.
    next_target: NetworkOutput  # The target network at the next state.
    next_online: NetworkOutput  # The online network at the next state.
    next_chooser: NetworkOutput  # Picks the next action: next_online with double_q, else next_target.
    action: jax.Array  # (B,) int32
    reward: jax.Array  # (B,): the discounted sum over the transition's steps.
    discount: jax.Array  # (B,): gamma ** steps, or 0 where nothing is bootstrapped.
    key: jax.Array  # A new random key at each update.
    state: jax.Array  # (B, *frame, stack), as the networks saw it, and so after any augmentation.
    next_state: Any  # Shaped and augmented like `state`. It is None with rollouts.
    target: NetworkOutput  # The target network at the state.
    apply: Callable[[jax.Array], NetworkOutput]  # Runs the online network on any batch of states.
    apply_target: Callable[[jax.Array], NetworkOutput]  # Runs the target network on any batch of states.

    def check_shapes(self, shapes: Mapping[str, str]) -> None:
        """Raises UserError unless these fields have these shapes. It runs only while the loss is traced.

        A shape has a letter per axis, and axes with the same letter must be equally long. B is the batch. The
        reward and the discount are always checked, since a column of either would broadcast without an error.

        Example:
            inputs.check_shapes({"online.heads": "BAK", "next_target.heads": "BAK"})
        """
        columns = {name: "B" for name in ("reward", "discount") if jnp.ndim(getattr(self, name))}
        sizes: dict[str, int] = {}
        for name, axes in {"action": "B", **columns, **shapes}.items():
            found = operator.attrgetter(name)(self).shape
            sizes = dict(zip(axes, found, strict=False)) | sizes
            if found != tuple(map(sizes.get, axes)):
                known = ", ".join(f"{axis} = {size}" for axis, size in sizes.items())
                raise UserError(
                    f"The loss needs {name} of shape ({', '.join(axes)}), where {known}, and it has the shape "
                    f"{found}. Bind a network and a loss that belong together."
                )


# Each example's loss, and named arrays whose means are logged.
Logged = tuple[jax.Array, dict[str, jax.Array]]
# A loss returns each example's loss, (B,), and optionally named arrays whose means are logged.
Loss = Callable[[LossInputs], jax.Array | tuple[jax.Array, Mapping[str, jax.Array]]]
# An augmentation maps states (B, *frame, stack) and a random key to states of the same shape.
Augmentation = Callable[[jax.Array, jax.Array], jax.Array]
# An exploration maps preferences (N, A) and the current epsilon to action probabilities (N, A), in numpy.
Exploration = Callable[[Array, float], Array]


def select(values: jax.Array, action: jax.Array) -> jax.Array:
    """Picks each example's entry for its action.

    Args:
        values: (B, A, ...), such as Q-values or quantiles.
        action: (B,) integers.

    Returns:
        (B, ...). For example, `select(inputs.online.q_values, inputs.action)` is Q(s, a).
    """
    # A masked sum, since the gradient of a gather is a scatter-add, which is slow on a deterministic GPU.
    mask = jax.nn.one_hot(action, values.shape[1], dtype=values.dtype)
    return jnp.sum(values * jnp.expand_dims(mask, range(2, values.ndim)), axis=1)
