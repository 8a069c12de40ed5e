"""Lays stacks of frames out as networks and users expect them, with the stack on the last axis."""

import math

import numpy as np

from batch_rl.frames import native
from batch_rl.system.arrays import Array


def stack_ends(windows: Array, stack: int) -> tuple[Array, Array]:
    """Returns the first `stack` frames of each window, and the last, as (B, *frame, stack).

    `windows` is (B, W, *frame).
    """
    count, width, *shape = windows.shape
    firsts = np.empty((count, *shape, stack), windows.dtype)
    lasts = np.empty_like(firsts)
    if (library := native.library()) and windows.itemsize == 1 and windows.flags.c_contiguous:
        layout = count, width, stack, math.prod(shape)
        library.stack_windows(native.address(windows), *layout, native.address(firsts), native.address(lasts))
    else:
        for plane in range(stack):  # Numpy takes twice as long to copy all the planes at once.
            firsts[..., plane], lasts[..., plane] = windows[:, plane], windows[:, plane - stack]
    return firsts, lasts


def stack_each(frames: Array, out: Array) -> None:
    """Fills `out`, which is (N, *frame, stack), with the stack that begins at each of the first N frames.

    Both arrays must be contiguous.
    """
    count, *shape, stack = out.shape
    if (library := native.library()) and frames.itemsize == 1:
        layout = count, 1, stack, math.prod(shape)
        library.stack_windows(native.address(frames), *layout, native.address(out), 0)
    else:
        for plane in range(stack):
            out[..., plane] = frames[plane : plane + count]
