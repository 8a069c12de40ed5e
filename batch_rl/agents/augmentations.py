"""Augmentations for `Agent.augment`: functions from a batch of states and a random key to other states."""

from typing import Annotated

import jax
import jax.numpy as jnp

from batch_rl.agents.parts import Range, bindable
from batch_rl.agents.torsos import image_axis
from batch_rl.errors import UserError


@bindable
def random_shift(
    states: jax.Array, key: jax.Array, max_shift: Annotated[int, Range(0, 512)] = 4
) -> jax.Array:
    """Moves each state by up to `max_shift` pixels along both axes, and fills the gap with its edge's pixels.

    All the frames of a state move together. From Kostrikov et al. 2021, "Image Augmentation Is All You Need".
    To apply it to every batch, bind `Agent.augment = @random_shift`.

    Args:
        states: (B, height, width, stack). Frames may also have channels, before or after their height and width.
        key: a JAX random key.
        max_shift: the largest shift in either direction, in pixels.

    Returns:
        The shifted states, with the same shape and dtype.
    """
    axis = 0 if states.ndim == 4 else image_axis(states.shape[1:-1])
    if axis is None:
        raise UserError(
            f"random_shift needs frames, and these states have the shape {states.shape[1:]}. Drop Agent.augment."
        )
    # Height and width come last, as they lie in memory, so that whole lines are copied.
    sides = (axis + 1, axis + 2)
    images = jnp.moveaxis(states, sides, (-2, -1))
    padded = jnp.pad(images, [(0, 0)] * (states.ndim - 2) + [(max_shift, max_shift)] * 2, "edge")
    corners = jax.random.randint(key, (len(states), 2), 0, 2 * max_shift + 1)

    def crop(frames: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(frames, (*[0] * (frames.ndim - 2), *corner), images.shape[1:])

    return jnp.moveaxis(jax.vmap(crop)(padded, corners), (-2, -1), sides)
