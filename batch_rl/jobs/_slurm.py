"""The Slurm executor: one job array through submitit, whose tasks requeue while they make progress."""

import dataclasses
import getpass
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batch_rl.dataset.lock import read_status
from batch_rl.errors import UserError, require
from batch_rl.jobs._job import Job, read_record, update_record
from batch_rl.jobs._local import mark_launched
from batch_rl.jobs._supervisor import Supervisor
from batch_rl.jobs.resources import Slots
from batch_rl.jobs.slurm_options import SlurmOptions
from batch_rl.jobs.status import read_state
from batch_rl.runs.metrics import read_metrics
from batch_rl.system.gpus import find_gpus
from batch_rl.system.machine import usable_cores
from batch_rl.system.wording import format_duration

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
    usable_seconds: float  # From the start to the warning.
    idle_timeouts: int = 0  # In a row.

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

    def _find_gpus(self) -> Sequence[str]:
        if not self.gpus:
            return []
        if not (gpus := find_gpus(expected=True)).usable:
            reason = (
                "The job asked for a GPU, but JAX finds none. Install the `cuda` extra, and check --setup."
            )
            self._fail(reason)
            raise UserError(reason)
        return gpus.ids

    def _fail(self, reason: str) -> None:
        for job in self._unfinished():
            update_record(job.folder, error=reason, error_time=time.time())

    def checkpoint(self) -> Any:
        """The task to requeue, or None to give up."""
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


def queued_jobs() -> set[str]:
    """The ids of this user's array tasks that are pending or running."""
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise UserError(f"squeue failed, so nothing was submitted: {result.stderr.strip()}")
    return set(result.stdout.split())


def not_queued(jobs: Sequence[Job]) -> list[Job]:
    """Leaves out the jobs that an earlier launch has in Slurm's queue."""
    ids = {job: read_record(job.folder).get("slurm_job") for job in jobs}
    queued = queued_jobs() if any(ids.values()) and shutil.which("squeue") else set()
    return [job for job in jobs if ids[job] not in queued]


def submit(root: Path, jobs: Sequence[Job], options: SlurmOptions, num_envs: int, max_retries: int) -> str:
    """Returns the array's id."""
    submitit = require("submitit", "slurm")
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Launch from a Slurm login node, or drop --executor=slurm.")
    if not str(root).isprintable() or re.search(r"[%\\'\"]", str(root)):
        raise UserError(
            f"Slurm cannot log under {str(root)!r}. Choose a --root with no %, quote or backslash in it."
        )
    parameters = options.parameters(num_envs)
    # Task.checkpoint decides when to give up, so submitit's own count of time-outs must never run out.
    executor = submitit.SlurmExecutor(root / ".slurm", max_num_timeout=10**9)
    executor.update_parameters(**parameters)
    size, usable = options.runs_per_task, 60 * parameters["time"] - parameters["signal_delay_s"]
    tasks = [Task(jobs[i : i + size], options.gpus, max_retries, usable) for i in range(0, len(jobs), size)]
    for job in jobs:
        mark_launched(job)
    try:
        submitted = executor.submit_array(tasks)
    except submitit.core.utils.FailedJobError as error:
        reason = f"sbatch refused the jobs: {' '.join(str(error).split())}"
        for job in jobs:
            update_record(job.folder, error=reason, error_time=time.time())
        raise UserError(reason) from error
    for task, handle in zip(tasks, submitted, strict=True):
        for job in task.jobs:
            update_record(job.folder, slurm_job=handle.job_id)
    return submitted[0].job_id.partition("_")[0]
