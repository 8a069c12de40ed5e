"""The type of a numpy array in annotations."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_ALIGNMENT = 64  # bytes


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """`np.empty` at an address that JAX's CPU back end can use as it is. It copies other arrays, on another thread."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
