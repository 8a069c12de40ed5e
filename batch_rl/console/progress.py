"""A progress bar on a terminal, and plain periodic lines anywhere else."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from batch_rl.console.output import say, tolerant
from batch_rl.console.wording import plain

# Receives the share done and a description, as `ProgressBar.show` does.
OnProgress = Callable[[float, str], None]

_BAR_SECONDS = 0.2
_PLAIN_SECONDS = 30


class ProgressBar:
    """Shows one task on standard error. Lines printed meanwhile appear above the bar."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        # A bar takes over `sys.stdout`, which is not safe from several threads at once.
        self._live = sys.stderr.isatty() and threading.current_thread() is threading.main_thread()
        self._due = 0.0 if self._live else time.monotonic() + _PLAIN_SECONDS / 6

    def __enter__(self) -> Self:
        if self._live:
            self._bar = Progress(
                BarColumn(bar_width=12),
                TaskProgressColumn(),
                TextColumn("{task.description}", markup=False),
                console=Console(file=tolerant(sys.stderr), soft_wrap=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task("", total=1)
            self._bar.start()
        return self

    def show(self, share_done: float, text: str) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + (_BAR_SECONDS if self._bar else _PLAIN_SECONDS)
        if self._bar:
            self._bar.update(self._task, completed=share_done, description=plain(text), refresh=True)
        else:
            say(f"{share_done:4.0%} {text}", error=True)

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
