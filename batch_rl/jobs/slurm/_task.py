"""Runs on a Slurm node: supervises one array task's runs, and requeues the task while they make progress."""

import dataclasses
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batch_rl.console.wording import format_duration
from batch_rl.errors import UserError, require
from batch_rl.jobs._job import Job, update_record
from batch_rl.jobs._supervisor import Supervisor
from batch_rl.jobs.resources import Slots
from batch_rl.jobs.status import read_state
from batch_rl.runs.metrics import read_metrics
from batch_rl.storage.lock import read_status
from batch_rl.system.gpus import Gpus, find_gpus, slurm_gave_gpus, why_unusable
from batch_rl.system.machine import usable_cores

_MAX_IDLE_TIMEOUTS = 2
_SIGNAL_SLACK_SECONDS = 60  # Slurm may send its warning this much earlier than asked.


def _progress(jobs: Sequence[Job]) -> int:
    return sum(read_state(job.folder, job.name).iteration + len(read_metrics(job.folder)) for job in jobs)


@dataclass
class Task:
    """One element of the array. submitit calls it, and calls `checkpoint` when Slurm warns of the end."""

    jobs: Sequence[Job]
    gpus: int
    max_retries: int
    usable_seconds: float  # From the task's start until Slurm warns of the time limit.
    idle_timeouts: int = 0  # How many times in a row the task has timed out without progress.

    def __call__(self) -> None:
        self._began, self._progress_at_start = time.monotonic(), _progress(self.jobs)
        self._supervisor: Supervisor | None = None
        slots = Slots(len(self.jobs), max(1, usable_cores() // len(self.jobs)))
        gpus = self._find_gpus()
        jobs, failed = self._unfinished(), False
        while jobs:
            self._supervisor = Supervisor(jobs, slots, gpus, self.max_retries)
            self._supervisor.run()
            failed |= bool(self._supervisor.failed)
            if jobs := self._supervisor.stopped:
                # Probably Slurm, which is about to requeue or kill this task. Ending now would look like success.
                time.sleep(_SIGNAL_SLACK_SECONDS)
        if failed:
            raise UserError("A run failed. See `batch-rl status`, and log.txt in the run's folder.")

    def _unfinished(self) -> list[Job]:
        return [job for job in self.jobs if read_state(job.folder, job.name).state != "finished"]

    def _find_gpus(self) -> Gpus:
        if not (self.gpus or slurm_gave_gpus()):
            # The node's GPUs may be in plain view, but they are other jobs'.
            os.environ["JAX_PLATFORMS"] = "cpu"
            return Gpus()
        if not (gpus := find_gpus(expected=True)).usable:
            reason = f"The job asked for a GPU, but JAX finds none. {why_unusable(gpus)} Check --setup too."
            self._fail(reason)
            raise UserError(reason)
        return gpus

    def _fail(self, reason: str) -> None:
        for job in self._unfinished():
            update_record(job.folder, error=reason, error_time=time.time())

    def checkpoint(self) -> Any:
        """Stops the runs. Returns the task to requeue, or None if it has timed out too often without progress."""
        if self._supervisor:
            self._supervisor.stop()
        timed_out = time.monotonic() - self._began >= self.usable_seconds - _SIGNAL_SLACK_SECONDS
        idle = 0 if _progress(self.jobs) > self._progress_at_start else self.idle_timeouts + timed_out
        if idle < _MAX_IDLE_TIMEOUTS:
            return require("submitit", "slurm").helpers.DelayedSubmission(
                dataclasses.replace(self, idle_timeouts=idle)
            )
        job = (self._unfinished() or self.jobs)[0]
        rate = (read_status(job.folder) or {}).get("steps_per_second")
        needed = format_duration(job.training_steps / rate if rate else self.usable_seconds)
        self._fail(
            f"Timed out {idle} times with no new shard. An iteration needs at least {needed}, and then its "
            "evaluation. Raise --time, or lower Runner.training_steps in a new run."
        )
        return None
