"""Runs jobs on this machine, which is the launcher's default, and shows their progress in a live table."""

import contextlib
import sys
import time
from collections.abc import Sequence

from rich.live import Live
from rich.text import Text

from batch_rl.console.output import say
from batch_rl.jobs._job import Job
from batch_rl.jobs._supervisor import Supervisor
from batch_rl.jobs.resources import Slots
from batch_rl.jobs.status import read_state
from batch_rl.jobs.status_table import format_table
from batch_rl.system.gpus import Gpus
from batch_rl.system.signals import stop_on_signals

_PLAIN_SECONDS = 60  # The time between tables when the output is not a terminal.


def run_locally(jobs: Sequence[Job], todo: Sequence[Job], slots: Slots, gpus: Gpus, max_retries: int) -> int:
    """Runs `todo`, and shows all of `jobs`. Returns the exit status."""
    for job in todo:
        job.mark_launched()
    supervisor = Supervisor(todo, slots, gpus, max_retries)

    def table(max_rows: int | None = None) -> str:
        return format_table([read_state(job.folder, job.name) for job in jobs], max_rows)

    live = Live(auto_refresh=False, transient=True) if sys.stdout.isatty() else None
    due = time.monotonic() + (0 if live else _PLAIN_SECONDS / 4)
    with stop_on_signals() as stop, live or contextlib.nullcontext():

        def on_poll() -> None:
            nonlocal due
            stop.check()
            if time.monotonic() < due:
                return
            if live:
                text = Text(table(max(1, live.console.height - 4)), no_wrap=True, overflow="ellipsis")
                live.update(text, refresh=True)
            else:
                say(table(20) + "\n")
            due = time.monotonic() + (1 + len(jobs) / 100 if live else _PLAIN_SECONDS)

        supervisor.run(on_poll)
    say(table())
    for job in supervisor.stopped:
        say(f"{job.name} was stopped by a signal. Launch again to resume it.", error=True)
    for job, reason in supervisor.failed.items():
        times = f" {supervisor.tries[job]} times" if supervisor.tries[job] > 1 else ""
        log = f"\n  Log: {job.log}" if supervisor.tries[job] else ""
        say(f"{job.name} failed{times}: {reason}{log}", error=True)
    return int(bool(supervisor.failed or supervisor.stopped))
