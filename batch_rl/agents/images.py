"""Finds the image in an observation that has channels, wherever another library has put them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

_SMALLEST_SIDE = 20  # Smaller grids, such as a maze's cells, hold symbols more often than pixels.


def image_axis(frame_shape: Sequence[int]) -> int | None:
    """Returns the axis of a frame's height, which its width follows, or None if the frame is no image.

    For example, it is 1 for (4, 84, 84), 0 for (210, 160, 3), and None for (128,) and (7, 7, 3).
    """
    sides = {axis: min(frame_shape[axis : axis + 2]) for axis in range(len(frame_shape) - 1)}
    axis = max(sides, key=sides.__getitem__, default=None)
    return axis if axis is not None and sides[axis] >= _SMALLEST_SIDE else None


def as_planes(states: jax.Array) -> jax.Array:
    """Turns states (B, *frame, stack) of images with channels into (B, height, width, channels * stack).

    Other states are returned as they are.
    """
    axis = image_axis(states.shape[1:-1])
    if axis is None or states.ndim == 4:
        return states
    return jax.lax.collapse(jnp.moveaxis(states, (axis + 1, axis + 2), (1, 2)), 3)
