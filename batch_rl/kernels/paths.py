"""Chooses the *path* on which the torso runs: "sparse" for the C++ kernels, or "xla" for plain JAX."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from batch_rl.errors import UserError
from batch_rl.kernels import native

_ALL_THREADS = 2**31 - 1
_path = contextvars.ContextVar("compute_path", default=("xla", _ALL_THREADS))


def resolve_path(requested: str) -> tuple[str, str | None]:
    """Turns 'auto', 'sparse' or 'xla' into the path to use, and a note if that is a fallback."""
    if requested == "xla":
        return "xla", None
    if (backend := jax.default_backend()) != "cpu":
        if requested == "sparse":
            raise UserError(
                f"The sparse path runs on the CPU, but JAX uses the {backend}. "
                "Choose 'auto', or set JAX_PLATFORMS=cpu."
            )
        return "xla", None
    try:
        native.load()
    except native.Unavailable as error:
        if requested == "sparse":
            raise
        return "xla", f"Using plain XLA, whose updates take about five times as long. {error}"
    return "sparse", None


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
