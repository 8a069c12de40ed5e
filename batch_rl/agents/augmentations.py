"""Augmentations for `Agent.augment`: functions from a batch of states and a random key to other states."""

import jax
import jax.numpy as jnp

from batch_rl.errors import UserError


def random_shift(states: jax.Array, key: jax.Array, max_shift: int = 4) -> jax.Array:
    """Moves each state by up to `max_shift` pixels along both axes, and fills the gap with its edge's pixels.

    All the frames of a state move together. From Kostrikov et al. 2021, "Image Augmentation Is All You Need".
    To apply it to every batch, bind `Agent.augment = @random_shift`.

    Args:
        states: (B, height, width, stack).
        key: a JAX random key.
        max_shift: the largest shift in either direction, in pixels.

    Returns:
        The shifted states, with the same shape and dtype.
    """
    if states.ndim != 4:
        raise UserError(
            f"random_shift needs frames, and these states have the shape {states.shape[1:]}. Drop Agent.augment."
        )
    _, height, width, _ = states.shape
    # Frames come first, as they lie in memory, so that whole lines are copied.
    padded = jnp.pad(jnp.moveaxis(states, -1, 1), [(0, 0)] * 2 + [(max_shift, max_shift)] * 2, "edge")
    corners = jax.random.randint(key, (len(states), 2), 0, 2 * max_shift + 1)

    def crop(frames: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(frames, (0, *corner), (len(frames), height, width))

    return jnp.moveaxis(jax.vmap(crop)(padded, corners), 1, -1)
