"""What every entry point shares: short errors, exit codes, and stopping on a signal."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import NoReturn

from batch_rl.errors import Crash, UserError
from batch_rl.system.gpus import jax_environment
from batch_rl.system.modules import use_frozen_code
from batch_rl.system.output import say, tolerant

# SIGUSR2 is Slurm's warning of a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
LAUNCHER_PIPE = "BATCH_RL_LAUNCHER_PIPE"  # Names a descriptor that closes when the launcher ends.
# A launcher's job exits with this (EX_CONFIG) after a UserError, since Python gives 1 for a crash too.
REFUSED = 78
_REPEAT_SECONDS = 0.05


class Stopped(BaseException):
    """A signal asked the program to stop."""

    def __init__(self, signal_number: int):
        self.signal_number = signal_number


class StopFlag:
    """Records that a signal has asked the program to stop. Loops call `check` wherever stopping is safe.

    The signal handler does not raise, because its exception could interrupt the saving of an iteration, or be
    swallowed by a library.
    """

    def __init__(self) -> None:
        self.signal_number: int | None = None

    def check(self) -> None:
        if self.signal_number is not None:
            raise Stopped(self.signal_number)


def _heeded(numbers: Iterable[signal.Signals]) -> list[signal.Signals]:
    """Returns the signals to handle. It leaves out SIGHUP if that is being ignored, as under `nohup`."""
    return [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


@contextlib.contextmanager
def stop_on_signals() -> Iterator[StopFlag]:
    """Yields a flag that any of STOP_SIGNALS sets. Only the main thread can handle signals, so others' stay unset."""
    flag = StopFlag()
    if threading.current_thread() is not threading.main_thread():
        yield flag
        return

    def handle(number: int, _: FrameType | None) -> None:
        flag.signal_number = number
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C ends the process at once.

    previous = {number: signal.signal(number, handle) for number in _heeded(STOP_SIGNALS)}
    try:
        yield flag
    except UserError:
        flag.check()  # The same signal may have ended a worker that was still starting.
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _end_with_launcher(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGTERM)


class _Interrupter:
    """Makes each of STOP_SIGNALS raise KeyboardInterrupt, as Ctrl-C does, so that temporary files are removed."""

    def __init__(self) -> None:
        self.signal_number: int | None = None  # The first that came.
        for number in _heeded(STOP_SIGNALS):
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


def run_program(body: Callable[[], int | None]) -> NoReturn:
    """Runs the body of a command, and exits with the status that it returns.

    A UserError is printed without a traceback, and gives status 1, or REFUSED in a launcher's job. Any of
    STOP_SIGNALS gives 128 plus its number.
    """
    nowhere = open(os.devnull, "w")  # noqa: SIM115  (for a stream that the shell closed, as with `>&-`)
    sys.stdout, sys.stderr = tolerant(sys.stdout or nowhere), tolerant(sys.stderr or nowhere)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    os.environ["PYTHONSAFEPATH"] = "1"  # Helper processes must not import from the working directory.
    use_frozen_code()
    if pipe := os.environ.pop(LAUNCHER_PIPE, None):
        threading.Thread(target=_end_with_launcher, args=(int(pipe),), daemon=True).start()
    interrupter = _Interrupter()
    try:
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
