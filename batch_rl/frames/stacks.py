"""Lays stacks of frames out as networks and users expect them, with the stack on the last axis."""

import math

import numpy as np

from batch_rl.frames import native
from batch_rl.system.arrays import Array


def stack_ends(windows: Array, stack: int, ends: int = 2) -> Array:
    """Stacks the first frames of each window (B, W, *frame) and, if `ends` is 2, also the last ones.

    Returns a contiguous (ends, B, *frame, stack). The windows may lie apart, or overlap.
    """
    count, width, *shape = windows.shape
    out = np.empty((ends, count, *shape, stack), windows.dtype)
    if (library := native.library()) and windows.itemsize == 1 and count and windows[0].flags.c_contiguous:
        layout = count, windows.strides[0], width, stack, math.prod(shape), ends
        library.stack_ends(native.address(windows), *layout, native.address(out))
    else:
        for end, first in enumerate((0, width - stack)[:ends]):
            out[end] = np.moveaxis(windows[:, first : first + stack], 1, -1)
    return out
