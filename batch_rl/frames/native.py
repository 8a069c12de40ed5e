"""Loads the compiled half of this package. It is a plain C library, which needs neither JAX nor Python's headers."""

import ctypes
import functools
import importlib.machinery
from pathlib import Path

from batch_rl.system.arrays import Array

# Each function's number of arguments. All arguments (addresses and sizes) and results are 64-bit integers.
_FUNCTIONS = {
    "take_screen": 2,
    "shrink_screens": 1,
    "read_blocks": 4,
    "gather_stored": 3,
    "stack_ends": 8,
    "cut_tiles": 5,
    "join_tiles": 5,
}


def built(folder: Path) -> Path | None:
    """Returns the path of the library that was compiled in `folder` at install time, or None if there is none."""
    candidates = (folder / f"native{suffix}" for suffix in importlib.machinery.EXTENSION_SUFFIXES)
    return next((path for path in candidates if path.exists()), None)


@functools.cache
def library() -> ctypes.CDLL | None:
    """Returns the library, or None if it was not built."""
    if not (path := built(Path(__file__).parent / "csrc")):
        return None
    loaded = ctypes.CDLL(str(path))
    for name, arguments in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [ctypes.c_int64] * arguments, ctypes.c_int64
    return loaded


def address(array: Array) -> int:
    """Returns the address of an array's data. The caller must keep the array alive while native code uses it."""
    return array.ctypes.data
