"""Lays stacks of frames out as networks and users expect them, with the stack on the last axis."""

import numpy as np

from batch_rl.frames import native
from batch_rl.system.arrays import Array


def stack_last(frames: Array) -> Array:
    """Returns (B, stack, *frame) as a contiguous (B, *frame, stack). The stacks may lie apart, or overlap."""
    library = native.library()
    if not (library and frames.dtype == np.uint8 and frames.size and frames[0].flags.c_contiguous):
        return np.ascontiguousarray(np.moveaxis(frames, 1, -1))
    count, planes, *shape = frames.shape
    out = np.empty((count, *shape, planes), np.uint8)
    pixels = frames.size // (count * planes)
    library.stack_last(native.address(frames), count, frames.strides[0], planes, pixels, native.address(out))
    return out
