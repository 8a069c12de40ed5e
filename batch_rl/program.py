"""What every entry point shares: short errors, exit codes, and stopping on a signal."""

import contextlib
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from batch_rl.console.output import say, tolerant
from batch_rl.errors import Crash, UserError
from batch_rl.system.gpus import jax_environment
from batch_rl.system.signals import Stopped, heeded_signals
from batch_rl.usercode.modules import use_frozen_code

LAUNCHER_PIPE = "BATCH_RL_LAUNCHER_PIPE"  # Names a descriptor that closes when the launcher ends.
# A launcher's job exits with this (EX_CONFIG) after a UserError, since Python gives 1 for a crash too.
REFUSED = 78
_REPEAT_SECONDS = 0.05


def _end_with_launcher(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGTERM)


class _Interrupter:
    """Makes each of STOP_SIGNALS raise KeyboardInterrupt, as Ctrl-C does, so that temporary files are removed."""

    def __init__(self) -> None:
        self.signal_number: int | None = None  # The first that came.
        for number in heeded_signals():
            # A shell makes its background commands ignore the Ctrl-C that is meant for another.
            if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._interrupt)
        sys.unraisablehook = self._repeat_if_lost

    def _interrupt(self, number: int, _: FrameType | None) -> None:
        self.signal_number = self.signal_number or number
        raise KeyboardInterrupt

    def _repeat_if_lost(self, lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that it raises inside a destructor, or JAX's callback for garbage collection."""
        if lost.exc_type is KeyboardInterrupt and self.signal_number:
            threading.Timer(_REPEAT_SECONDS, os.kill, (os.getpid(), self.signal_number)).start()
        else:
            sys.__unraisablehook__(lost)


@contextlib.contextmanager
def loading_libraries() -> Iterator[None]:
    """Speeds up a command's import of JAX, whose objects last as long as the process.

    The garbage collector would otherwise look through them again and again: as they load, later on, and at the exit.
    """
    if "jax" in sys.modules:  # A program has called the command, and its own objects must stay collectable.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_program(body: Callable[[], int | None]) -> NoReturn:
    """Runs the body of a command, and exits with the status that it returns.

    A UserError is printed without a traceback, and gives status 1, or REFUSED in a launcher's job. Any of
    STOP_SIGNALS gives 128 plus its number.
    """
    nowhere = open(os.devnull, "w")  # noqa: SIM115  (for a stream that the shell closed, as with `>&-`)
    sys.stdout, sys.stderr = tolerant(sys.stdout or nowhere), tolerant(sys.stderr or nowhere)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    os.environ["PYTHONSAFEPATH"] = "1"  # Helper processes must not import from the working directory.
    if pipe := os.environ.pop(LAUNCHER_PIPE, None):
        threading.Thread(target=_end_with_launcher, args=(int(pipe),), daemon=True).start()
    interrupter = _Interrupter()
    try:
        use_frozen_code()
        with jax_environment():
            status = body() or 0
        sys.stdout.flush()
    except Stopped as stop:
        say("Stopped. Finished iterations are saved: run the same command to continue.", error=True)
        status = 128 + stop.signal_number
    except (KeyboardInterrupt, Exception) as error:
        # A library may turn the interruption into an error of its own, as an import of compiled code does.
        if interrupter.signal_number or isinstance(error, KeyboardInterrupt):
            say("Stopped.", error=True)
            status = 128 + (interrupter.signal_number or signal.SIGINT)
        elif isinstance(error, UserError):
            say(f"Error: {error}", error=True)
            status = REFUSED if pipe and not isinstance(error, Crash) else 1
        else:
            raise
    sys.exit(status)
