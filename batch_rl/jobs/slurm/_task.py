"""Runs on a Slurm node: supervises one array task's runs, and requeues the task while they make progress."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from batch_rl.console.output import say
from batch_rl.console.wording import format_duration
from batch_rl.errors import UserError
from batch_rl.jobs._job import Job, read_record, update_record
from batch_rl.jobs._supervisor import Supervisor
from batch_rl.jobs.resources import Slots
from batch_rl.jobs.slurm.commands import ask
from batch_rl.jobs.status import read_state
from batch_rl.storage.lock import read_status
from batch_rl.storage.metrics_file import read_metrics
from batch_rl.storage.records import parse_record
from batch_rl.system.gpus import Gpus, find_gpus, slurm_gave_gpus, why_unusable
from batch_rl.system.machine import usable_cores
from batch_rl.system.mps import under_mps
from batch_rl.system.signals import Stopped

_MAX_IDLE_TIMEOUTS = 2
_SIGNAL_SLACK_SECONDS = 60  # Slurm may send its warning this much earlier than asked.


@dataclass(frozen=True)
class Task:
    """One element of a job array."""

    jobs: Sequence[Job]
    gpus: int
    max_retries: int
    usable_seconds: float  # From the task's start until Slurm warns of the time limit.
    mps_logs: str | None = None  # If it is set, the task runs an MPS daemon of its own.

    def run(self) -> None:
        began, before = time.monotonic(), self._progress()
        # Slurm sends SIGTERM to the runs too, and waits while they stop. A handler, unlike SIG_IGN, is not inherited.
        signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            signal.signal(signal.SIGUSR2, _heed_warning)
            with contextlib.ExitStack() as stack:
                self._supervise(self._take_gpus(stack))
        except Stopped:
            timed_out = time.monotonic() - began >= self.usable_seconds - _SIGNAL_SLACK_SECONDS
            idle = read_record(self.jobs[0].folder).idle_timeouts + timed_out
            self._requeue(0 if self._progress() > before else idle)

    def _supervise(self, gpus: Gpus) -> None:
        slots = Slots(len(self.jobs), max(1, usable_cores() // len(self.jobs)))
        # At first the launch knows better than a run's state, which is "finished" also with a checkpoint to redo.
        jobs = self._unfinished() if os.environ.get("SLURM_RESTART_COUNT") else self.jobs
        failed = False
        while jobs:
            supervisor = Supervisor(jobs, slots, gpus, self.max_retries)
            supervisor.run()
            failed |= bool(supervisor.failed)
            if jobs := supervisor.stopped:
                # Probably Slurm, which is about to requeue or kill this task. Ending now would look like success.
                time.sleep(_SIGNAL_SLACK_SECONDS)
        if failed:
            raise UserError("A run failed. See `batch-rl status`, and log.txt in the run's folder.")

    def _requeue(self, idle_timeouts: int) -> NoReturn:
        """Puts the task back in the queue, unless it has timed out too often in a row without progress."""
        if idle_timeouts >= _MAX_IDLE_TIMEOUTS:
            job = (self._unfinished() or self.jobs)[0]
            rate = status.steps_per_second if (status := read_status(job.folder)) else None
            needed = format_duration(job.training_steps / rate if rate else self.usable_seconds)
            self._fail(
                f"Timed out {idle_timeouts} times with no new shard. An iteration needs at least {needed}, and then "
                "its evaluation. Raise --time, or lower Runner.training_steps in a new run."
            )
        update_record(self.jobs[0].folder, idle_timeouts=idle_timeouts)
        # One task of an array has the array's own id as its SLURM_JOB_ID, and that would requeue them all.
        array, number = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        ask("scontrol", "requeue", f"{array}_{number}" if array else os.environ["SLURM_JOB_ID"], seconds=60)
        sys.exit("The job is requeued.")

    def _take_gpus(self, stack: contextlib.ExitStack) -> Gpus:
        gpus = self._find_gpus()
        try:
            return stack.enter_context(under_mps(gpus, Path(self.mps_logs) if self.mps_logs else None))
        except UserError as error:
            self._fail(str(error))

    def _find_gpus(self) -> Gpus:
        if not (self.gpus or slurm_gave_gpus()):
            os.environ["JAX_PLATFORMS"] = "cpu"  # Any GPUs in view are other jobs'.
            return Gpus()
        if not (gpus := find_gpus(expected=True)).usable:
            self._fail(
                f"The job asked for a GPU, but JAX finds none. {why_unusable(gpus)} Check --setup too."
            )
        return gpus

    def _unfinished(self) -> list[Job]:
        return [job for job in self.jobs if read_state(job.folder, job.name).state != "finished"]

    def _progress(self) -> int:
        folders = [job.folder for job in self.jobs]
        return sum(read_state(folder, "").iteration + len(read_metrics(folder)) for folder in folders)

    def _fail(self, reason: str) -> NoReturn:
        for job in self._unfinished():
            job.mark_failed(reason)
        raise UserError(reason)


def _heed_warning(number: int, _: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # A second warning must not cut short the stopping of the runs.
    say("Slurm warns of the end, so the runs are being stopped.")
    raise Stopped(number)


if __name__ == "__main__":
    tasks = parse_record(Path(sys.argv[1]).read_bytes(), list[Task])
    try:
        tasks[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))].run()
    except UserError as error:
        sys.exit(f"Error: {error}")
