"""Loads the compiled half of this package. It is a plain C library, which needs neither JAX nor Python's headers."""

import array
import ctypes
import functools
import importlib.machinery
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from batch_rl.system.arrays import Array

_FOLDER = Path(__file__).parent / "csrc"
_ROOT = Path(__file__).parents[2]  # A clone, or site-packages.
# Each function's number of arguments. All arguments (addresses and sizes) and results are 64-bit integers.
_FUNCTIONS = {
    "take_screen": 3,
    "shrink_screens": 1,
    "read_windows": 3,
    "read_steps": 5,
    "plan_packed": 4,
    "stack_windows": 7,
    "cut_tiles": 5,
    "join_tiles": 5,
}


def built(folder: Path) -> Path | None:
    """Returns the path of the library that was compiled in `folder` at install time, or None if there is none."""
    candidates = (folder / f"native{suffix}" for suffix in importlib.machinery.EXTENSION_SUFFIXES)
    return next((path for path in candidates if path.exists()), None)


def how_to_build() -> str:
    """Returns the sentences that say how to build this library and the kernels."""
    # In a clone, `python -m` imports the clone, where a plain `pip install .` leaves no library.
    if (_ROOT / "setup.py").is_file():
        how = f"in place: pip install -v -e {shlex.quote(str(_ROOT))}"
    else:
        how = "from its source, with pip's -v --force-reinstall --no-deps --no-cache-dir"
    return f"With GCC or Clang installed, reinstall batch_rl {how} (-v shows any errors of the compiler)."


@functools.cache
def library() -> ctypes.CDLL | None:
    """Returns the library, or None if it was not built or does not load."""
    if not (path := built(_FOLDER)):
        return None
    try:
        loaded = ctypes.CDLL(str(path))
        for name, arguments in _FUNCTIONS.items():
            function = getattr(loaded, name)
            function.argtypes, function.restype = [ctypes.c_int64] * arguments, ctypes.c_int64
    except (OSError, AttributeError):  # It was built for another machine, or from older sources.
        return None
    return loaded


def slowness_note() -> str | None:
    """Returns the cost and the fix if the library is missing, and otherwise None."""
    if library():
        return None
    return (
        "The C++ code for frames was not built or does not load, so drawing batches takes several times as long. "
        + how_to_build()
    )


def address(values: Array) -> int:
    """Returns the address of an array's data. The caller must keep the array alive while native code uses it."""
    try:  # This takes a quarter of the time that `ctypes.data` does.
        return ctypes.addressof(ctypes.c_char.from_buffer(values))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # The array is read-only or empty.
        return values.ctypes.data


class Struct:
    """A C struct whose fields are all 64 bits wide. An array stands for its address, and None for a null pointer."""

    def __init__(self, *fields: int | Array | None):
        self._fields = fields  # This keeps the arrays alive.
        self.values = array.array("q", [address(f) if isinstance(f, np.ndarray) else f or 0 for f in fields])
        self.address = self.values.buffer_info()[0]


def addresses(structs: Sequence[Struct]) -> Array:
    """Returns an array of pointers to these structs. The caller must keep them alive while native code uses it."""
    return np.array([struct.address for struct in structs], np.int64)
