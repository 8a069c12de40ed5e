"""Schedules for `Optimizer.learning_rate`: functions from the number of updates so far to a rate."""

import jax
import jax.numpy as jnp


def falling_rate(
    updates: jax.Array, first_rate: float = 4e-4, last_rate: float = 1e-4, num_updates: int = 100_000
) -> jax.Array:
    """Moves geometrically from the first rate to the last over `num_updates` updates, and then stays there."""
    return first_rate * (last_rate / first_rate) ** jnp.minimum(1, updates / float(num_updates))
