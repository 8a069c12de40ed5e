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

from batch_rl.dataset._lock import read_status
from batch_rl.errors import UserError, require
from batch_rl.experiment._machine import usable_cores
from batch_rl.experiment._metrics import read_metrics
from batch_rl.experiment._progress import format_duration
from batch_rl.jobs._cost import MEMORY_PER_RUN, Slots, cores_needed, jax_finds_gpu, visible_gpus
from batch_rl.jobs._job import Job, read_record, update_record
from batch_rl.jobs._local import mark_launched
from batch_rl.jobs._status import read_state
from batch_rl.jobs._supervisor import Supervisor

_MAX_IDLE_TIMEOUTS = 2
_SIGNAL_SLACK_SECONDS = 60  # Slurm may send its warning this much earlier than asked.
_OURS = ("array", "signal", "output", "error", "open-mode", "time", "no-requeue")


def parse_minutes(text: str) -> int:
    """A time limit in any of sbatch's forms, or like 90m, 12h or 2d."""
    seconds = 0
    if match := re.fullmatch(r"(\d{1,6})([mhd])", text):
        seconds = int(match[1]) * {"m": 60, "h": 3600, "d": 86400}[match[2]]
    elif match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d\d?){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(
            part * unit for part, unit in zip(parts, units, strict=False)
        )
    if not seconds:
        raise UserError(
            f"Cannot read --time={text}. Write it like 12:00:00, 2-00:00:00, 12h or 90 (minutes)."
        )
    return -(-seconds // 60)


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    partition: str | None = None
    account: str | None = None
    time: str = "24:00:00"
    cpus: int | None = None  # Per array task.
    gpus: int = 0
    mem: str | None = None
    max_parallel: int | None = None  # Array tasks.
    runs_per_gpu: int = 1
    setup: Sequence[str] = ()  # Shell lines, on purpose.
    sbatch: Sequence[str] = ()  # "name=value" or "name".

    @property
    def runs_per_task(self) -> int:
        return self.runs_per_gpu * max(1, self.gpus)

    def parameters(self, num_envs: int) -> dict[str, Any]:
        """In submitit's names."""
        extra: dict[str, Any] = {"requeue": True}
        for option in self.sbatch:
            name, equals, value = option.removeprefix("--").partition("=")
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise UserError(
                    f"Cannot read --sbatch={option!r}. Write it like --sbatch=qos=long or --sbatch=exclusive."
                )
            if name in _OURS:
                raise UserError(f"The launcher sets sbatch's --{name} itself. Drop it from --sbatch.")
            extra[name.replace("-", "_")] = value if equals else True
        if self.mem and not re.fullmatch(r"\d+[KMGT]?B?", self.mem, re.IGNORECASE):
            raise UserError(f"Cannot read --mem={self.mem}. Write it like 8G or 8000M.")
        minutes = parse_minutes(self.time)
        memory = f"{(2 if self.gpus else 1) * 2 * self.runs_per_task * MEMORY_PER_RUN >> 20}M"
        parameters = {
            "job_name": "batch_rl",
            "partition": self.partition,
            "account": self.account,
            "time": minutes,
            "cpus_per_task": self.cpus
            or self.runs_per_task * max(2, cores_needed(num_envs, gpu=self.gpus > 0)),
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "mem": self.mem or (None if {"mem_per_cpu", "mem_per_gpu"} & set(extra) else memory),
            "signal_delay_s": min(90, 15 * minutes),
            "array_parallelism": self.max_parallel or 10_000,
            "setup": list(self.setup),
            "stderr_to_stdout": True,
            "additional_parameters": extra,
        }
        # From Slurm 22.05 on, srun no longer inherits this from sbatch.
        parameters["srun_args"] = [
            f"--cpus-per-task={extra.get('cpus_per_task', parameters['cpus_per_task'])}"
        ]
        for text in (self.partition, self.account, *self.sbatch):
            if text and not text.isprintable():
                raise UserError(f"An sbatch option must be one line of text, not {text!r}.")
        return {name: value for name, value in parameters.items() if value is not None}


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

    def _find_gpus(self) -> list[str]:
        if not self.gpus:
            return []
        if not jax_finds_gpu():
            reason = (
                "The job asked for a GPU, but JAX finds none. Install the `cuda` extra, and check --setup."
            )
            self._fail(reason)
            raise UserError(reason)
        return visible_gpus()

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
