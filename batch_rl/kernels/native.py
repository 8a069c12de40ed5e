"""Finds the compiled library, picks its instruction set, and registers its handlers with XLA."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path

import jax

from batch_rl.errors import UserError
from batch_rl.frames.native import built, how_to_build

FORWARD = "batch_rl_forward"
ACT = "batch_rl_act"
BACKWARD = "batch_rl_backward"
INSTRUCTION_SET_VARIABLE = "BATCH_RL_INSTRUCTION_SET"

_FOLDER = Path(__file__).parent / "csrc"


class Unavailable(UserError):
    """The kernels cannot run. The message names the cause and the fix."""


class Library:
    """The kernels, loaded and registered with XLA."""

    def __init__(self, path: Path) -> None:
        self._dll = ctypes.CDLL(str(path))
        self._dll.batch_rl_tape_bytes.restype = self._dll.batch_rl_memo_bytes.restype = ctypes.c_size_t
        self._dll.batch_rl_instruction_set.restype = ctypes.c_char_p
        # `DirectNetwork` and `Descent` call these. csrc/handlers.cc describes them.
        pointer, flag = ctypes.c_void_p, ctypes.c_bool
        self.act_directly = self._function("act_directly", flag, pointer, pointer, flag)
        self.backward_directly = self._function("backward_directly", flag, pointer)
        self.step = self._function("step", flag, pointer, pointer, ctypes.c_int)
        self.catch_up = self._function("catch_up", None, pointer, ctypes.c_float, pointer, ctypes.c_size_t)
        names = itertools.takewhile(bool, map(self._dll.batch_rl_instruction_set, itertools.count()))
        # Those this CPU has, best first.
        self.instruction_sets: list[str] = [name.decode() for name in names]
        self.select(os.environ.get(INSTRUCTION_SET_VARIABLE) or self.instruction_sets[0])
        # Start the back end first, so that a refused handler raises an error here. A handler that is refused
        # while the back end starts would leave JAX unusable.
        jax.devices("cpu")
        for name in (FORWARD, ACT, BACKWARD):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(self._dll[name]), platform="cpu")

    def _function(self, name: str, result: type | None, *arguments: type) -> Callable[..., bool]:
        return ctypes.CFUNCTYPE(result, *arguments)((f"batch_rl_{name}", self._dll))

    def select(self, name: str) -> None:
        """Makes every later kernel call use this instruction set, even in functions that are already compiled."""
        if name not in self.instruction_sets:
            raise UserError(
                f"{INSTRUCTION_SET_VARIABLE} is {name!r}, but this CPU offers "
                f"{', '.join(self.instruction_sets)}. Name one of those, or unset it."
            )
        self._dll.batch_rl_select(self.instruction_sets.index(name))
        self.instruction_set = name

    def help_until(self, done: ctypes.c_bool) -> None:
        """Works on other threads' kernel calls until one of them sets `done`, or none comes for a while."""
        self._dll.batch_rl_help(ctypes.byref(done))

    def tape_bytes(self, layout: tuple[int, ...]) -> int:
        """Returns the size of the tape that a forward pass saves. `layout` is a `calls.Layout.native`."""
        return int(self._dll.batch_rl_tape_bytes(*layout))

    def memo_bytes(self, layout: tuple[int, ...]) -> int:
        """Returns the size of the memo that acting keeps between steps. `layout` is a `calls.Layout.native`."""
        return int(self._dll.batch_rl_memo_bytes(*layout))


@functools.cache
def load() -> Library:
    """Returns the registered library, or raises Unavailable."""
    if not (path := built(_FOLDER)):
        raise Unavailable(f"The CPU kernels were not built. {how_to_build()}")
    try:
        return Library(path)
    except (OSError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        problem = f"The CPU kernels do not load with jax {jax.__version__} ({cause})."
        raise Unavailable(f"{problem} {how_to_build()}") from error
