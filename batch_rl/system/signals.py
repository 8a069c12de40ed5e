"""Lets a long loop stop at a safe point when a signal asks it to."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from batch_rl.errors import UserError

# SIGUSR2 is Slurm's warning of a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)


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


def heeded_signals() -> list[signal.Signals]:
    """Returns the signals to handle. It leaves out SIGHUP if that is being ignored, as under `nohup`."""
    return [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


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

    previous = {number: signal.signal(number, handle) for number in heeded_signals()}
    try:
        yield flag
    except UserError:
        flag.check()  # The same signal may have ended a worker that was still starting.
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
