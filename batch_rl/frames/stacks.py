"""Lays stacks of frames out as networks and users expect them, with the stack on the last axis."""

import math

import numpy as np

from batch_rl.frames import native
from batch_rl.system.arrays import Array


def stack_ends(windows: Array, stack: int, ends: int = 2) -> list[Array]:
    """Makes states from windows of consecutive frames, given as an array (B, W, *frame).

    Returns a list of contiguous arrays (B, *frame, stack). The first holds each window's first `stack` frames. If
    `ends` is 2, a second holds the last `stack` frames. `windows` may be a view with gaps or overlaps.
    """
    count, width, *shape = windows.shape
    outs = [np.empty((count, *shape, stack), windows.dtype) for _ in range(ends)]
    if (library := native.library()) and windows.itemsize == 1 and count and windows[0].flags.c_contiguous:
        layout = count, windows.strides[0], width, stack, math.prod(shape)
        library.stack_ends(native.address(windows), *layout, *[*map(native.address, outs), 0][:2])
    else:
        for out, first in zip(outs, (0, width - stack), strict=False):
            out[:] = np.moveaxis(windows[:, first : first + stack], 1, -1)
    return outs
