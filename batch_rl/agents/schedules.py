"""Schedules for `Optimizer.learning_rate`: functions from the number of updates so far to a rate."""

import jax
import jax.numpy as jnp
import optax

from batch_rl.agents.parts import bindable
from batch_rl.agents.ranges import Count, Positive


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
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, peak_rate, warmup_updates, warmup_updates + num_updates
    )
    return jnp.asarray(schedule(updates))
