"""The data that passes between networks, losses and the learner. B is the batch and A the actions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from batch_rl.system.arrays import Array


class NetworkOutput(NamedTuple):
    """What a network returns. A plain (B, A) array stands for `NetworkOutput(q_values=array)`."""

    q_values: Any = None  # (B, A)
    heads: Any = None  # (B, A, K): ensemble members, quantiles, or logits over atoms.
    logits: Any = None  # (B, A): a model of the behaviour policy.
    scores: Any = None  # (B, A): what acting maximises, if that is not q_values.
    extras: Any = None  # Any other arrays that the loss needs.
    features: Any = None  # (B, F): the torso's output, which the head reads.

    @property
    def preferences(self) -> jax.Array:
        """(B, A): the greedy action is the largest."""
        return self.q_values if self.scores is None else self.scores


class LossInputs(NamedTuple):
    """What a loss receives. Gradients flow only through `online` and `apply`. What it does not use is not computed."""

    online: NetworkOutput  # The online network at the state.
    next_target: NetworkOutput  # The target network at the next state.
    next_online: NetworkOutput  # The online network at the next state.
    next_chooser: NetworkOutput  # Picks the next action: next_online with double_q, else next_target.
    action: jax.Array  # (B,) int32
    reward: jax.Array  # (B,): the discounted sum over the transition's steps.
    discount: jax.Array  # (B,): gamma ** steps, or 0 where nothing is bootstrapped.
    key: jax.Array  # A new random key at each update.
    state: Any = None  # (B, *frame, stack), as the networks saw it, and so after any augmentation.
    next_state: Any = None  # The same. None with rollouts.
    target: Any = None  # A NetworkOutput: the target network at the state.
    apply: Any = None  # From any batch of states to the online network's NetworkOutput.
    apply_target: Any = None  # The same for the target network.


Logged = tuple[jax.Array, dict[str, jax.Array]]
# Returns each example's loss, (B,), and optionally arrays whose means are logged.
Loss = Callable[[LossInputs], jax.Array | tuple[jax.Array, Mapping[str, jax.Array]]]
# From states (B, *frame, stack) and a random key to states of the same shape.
Augmentation = Callable[[jax.Array, jax.Array], jax.Array]
# From preferences (N, A) and the schedule's epsilon to probabilities (N, A), in numpy.
Exploration = Callable[[Array, float], Array]


def select(values: jax.Array, action: jax.Array) -> jax.Array:
    """Each example's entry for its action: (B, A, ...) and (B,) give (B, ...)."""
    # A masked sum, since the gradient of a gather is a scatter-add, which is slow on a deterministic GPU.
    mask = jax.nn.one_hot(action, values.shape[1], dtype=values.dtype)
    return jnp.sum(values * jnp.expand_dims(mask, range(2, values.ndim)), axis=1)
