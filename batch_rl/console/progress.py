"""A progress bar on a terminal, and plain periodic lines anywhere else.

Slow code calls `progress`, `tracked` or `advance`, which do nothing unless their thread has a `ProgressBar` open.
"""

import contextvars
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Self, TypeVar

from batch_rl.console.output import say, tolerant
from batch_rl.console.wording import format_duration, plain

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")

_BAR_SECONDS = 0.2
_PLAIN_SECONDS = 30

_open_bar: contextvars.ContextVar["ProgressBar"] = contextvars.ContextVar("progress bar")


class ProgressBar:
    """Shows the progress of a `with` block on standard error. Lines printed meanwhile appear above the bar."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        # A bar takes over `sys.stdout`, which is not safe from several threads at once.
        self._live = sys.stderr.isatty() and threading.current_thread() is threading.main_thread()
        self._due = 0.0 if self._live else time.monotonic() + _PLAIN_SECONDS / 6
        self.start, self.width = 0.0, 1.0  # The part of the bar that belongs to the item being worked on.
        self.steps, self.expected_steps = 0, 1
        self.played, self.began = 0, 0.0  # The steps that took time, and since when.

    def __enter__(self) -> Self:
        self._token = _open_bar.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open_bar.reset(self._token)
        if self._bar:
            self._bar.stop()

    def show(self, share_done: float, text: str) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + (_BAR_SECONDS if self._live else _PLAIN_SECONDS)
        if self._live:
            self._bar = bar = self._bar or _started_bar()
            bar.update(bar.task_ids[0], completed=share_done, description=plain(text), refresh=True)
        else:
            say(f"{share_done:4.0%} {text}", error=True)


def _started_bar() -> "Progress":
    # Imported late, so that quick commands start quickly.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    bar = Progress(
        BarColumn(bar_width=12),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(file=tolerant(sys.stderr), soft_wrap=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task("", total=1)
    bar.start()
    return bar


def progress(share_done: float, text: str) -> None:
    """Shows how much is done. Inside a `tracked` loop, the share is that of the loop's current item."""
    if bar := _open_bar.get(None):
        bar.show(bar.start + bar.width * share_done, text)


def tracked(items: Collection[Item], text: str) -> Iterator[Item]:
    """Yields the items, and gives each an equal part of the bar. Such loops may be nested."""
    bar = _open_bar.get(None) or ProgressBar()
    start, width = bar.start, bar.width
    try:
        for done, item in enumerate(items):
            bar.start, bar.width = start + width * done / len(items), width / len(items)
            progress(0, text)
            yield item
    finally:
        bar.start, bar.width = start, width


def expect_steps(total: int) -> None:
    """Makes the bar count this many of an emulator's steps, which `advance` then reports."""
    if bar := _open_bar.get(None):
        bar.steps, bar.expected_steps, bar.played, bar.began = 0, total, 0, time.monotonic()


def advance(steps: int, *, skipped: bool = False) -> None:
    """Counts steps as done. Those that were `skipped`, as they had been done before, say nothing of the time left."""
    if bar := _open_bar.get(None):
        bar.steps += steps
        bar.played += 0 if skipped else steps
        text = f"{bar.steps:,} of {bar.expected_steps:,} steps"
        if bar.played:
            left = (time.monotonic() - bar.began) / bar.played * (bar.expected_steps - bar.steps)
            text += f", {format_duration(left)} left"
        bar.show(bar.steps / bar.expected_steps, text)
