"""Holds the *path* on which the torso runs: "sparse" for the C++ kernels, or "xla" for plain JAX."""

import contextlib
import contextvars
from collections.abc import Iterator

from batch_rl.kernels import native

_ALL_THREADS = 2**31 - 1
_path = contextvars.ContextVar("compute_path", default=("xla", _ALL_THREADS))


def instruction_set() -> str:
    """Returns the instruction set in use: 'avx512', 'avx2' or 'portable', or 'none' if the kernels do not load."""
    try:
        return native.load().instruction_set
    except native.Unavailable:
        return "none"


@contextlib.contextmanager
def use_path(path: str, threads: int | None = None) -> Iterator[None]:
    """Sets the path for torsos that are traced inside the block, and limits the threads of a sparse forward pass.

    The path is not part of JAX's cache keys, so a jitted function keeps the path of its first trace.
    """
    token = _path.set((path, threads or _ALL_THREADS))
    try:
        yield
    finally:
        _path.reset(token)


def current_path() -> str:
    return _path.get()[0]


def forward_threads() -> int:
    return _path.get()[1]
