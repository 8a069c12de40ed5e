"""The type of a numpy array in annotations, and arrays that JAX can use without a copy."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_ALIGNMENT = 64  # bytes


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Returns an uninitialised array, like `np.empty`, whose address is a multiple of 64 bytes.

    JAX's CPU back end uses such an array in place. It copies any other, on another thread.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
