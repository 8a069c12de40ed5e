"""Submits job arrays to Slurm from the login node, through submitit."""

import contextlib
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from batch_rl.errors import UserError, require
from batch_rl.jobs._job import Job, read_record, update_record
from batch_rl.jobs._local import mark_launched
from batch_rl.jobs.slurm._task import Task
from batch_rl.jobs.slurm.commands import ask, queued_jobs
from batch_rl.jobs.slurm.options import SlurmOptions, clean_environment
from batch_rl.usercode.modules import same_batch_rl

_DEFAULT_ARRAY_SIZE = 1001  # Slurm's default MaxArraySize.


def not_queued(jobs: Sequence[Job]) -> list[Job]:
    """Leaves out the jobs that an earlier launch has in Slurm's queue."""
    ids = {job: read_record(job.folder).get("slurm_job") for job in jobs}
    queued = queued_jobs() if any(ids.values()) and shutil.which("squeue") else set()
    return [job for job in jobs if ids[job] not in queued]


def _max_array_size() -> int:
    config = ask("scontrol", "show", "config")[0] if shutil.which("scontrol") else ""
    limits = re.findall(r"(?:^MaxArraySize *= *|\bmax_array_tasks=)(\d+)", config, re.M)
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_SIZE))


class Submission:
    """Packs the jobs into as few arrays as the cluster allows. Building it checks them, and writes nothing."""

    def __init__(
        self, root: Path, jobs: Sequence[Job], options: SlurmOptions, num_envs: int, max_retries: int
    ):
        self._submitit = require("submitit", "slurm")
        if not str(root).isprintable() or re.search(r"[%\\'\"]", str(root)):
            raise UserError(
                f"Slurm cannot log under {str(root)!r}. Choose a --root with no %, quote or backslash in it."
            )
        self._folder, self._in_turn = root / ".slurm", options.max_parallel is not None
        self._parameters = parameters = options.parameters(num_envs)
        self._environment = {**clean_environment(parameters), **same_batch_rl()}
        if "export" in parameters["additional_parameters"]:  # The job may then start without these.
            exports = [f"export {name}={shlex.quote(value)}" for name, value in same_batch_rl().items()]
            parameters["setup"] = [*exports, *parameters["setup"]]
        size, usable = options.runs_per_task, 60 * parameters["time"] - parameters["signal_delay_s"]
        tasks = [
            Task(jobs[i : i + size], options.gpus, max_retries, usable) for i in range(0, len(jobs), size)
        ]
        limit = _max_array_size()
        self.arrays = [tasks[i : i + limit] for i in range(0, len(tasks), limit)]

    @property
    def script(self) -> str:
        """The first array's job script. Submitit has no public way to show one without submitting it."""
        count = len(self.arrays[0])
        command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(self._folder)])
        return self._submitit.slurm.slurm._make_sbatch_string(
            command, self._folder, map_count=count if count > 1 else None, **self._parameters
        )

    def check(self) -> bool:
        """Asks sbatch whether it would accept the script. Returns False if there is no sbatch to ask."""
        if not shutil.which("sbatch"):
            return False
        if (
            error := ask("sbatch", "--test-only", script=self.script, environment=self._environment)[1]
        ) is not None:
            raise UserError(f"sbatch refused the jobs: {error}")
        return True

    def submit(self, before: Callable[[], None]) -> list[str]:
        """Submits the arrays and returns their ids. `before` is called first, once all local checks have passed."""
        if not shutil.which("sbatch"):
            raise UserError(
                "There is no sbatch here. Launch from a Slurm login node, or drop --executor=slurm."
            )
        before()
        ids: list[str] = []
        with _environment(self._environment):
            for tasks in self.arrays:
                # Each array has its own cap, so under --max_parallel they take turns.
                ids.append(self._submit(tasks, after=ids[-1] if ids and self._in_turn else None))
        return ids

    def _submit(self, tasks: Sequence[Task], after: str | None) -> str:
        # Task.checkpoint decides when to give up, so submitit's own count of time-outs must never run out.
        executor = self._submitit.SlurmExecutor(self._folder, max_num_timeout=10**9)
        extra = self._parameters["additional_parameters"] | (
            {"dependency": f"afterany:{after}"} if after else {}
        )
        executor.update_parameters(**{**self._parameters, "additional_parameters": extra})
        jobs = [job for task in tasks for job in task.jobs]
        for job in jobs:
            mark_launched(job)
        try:
            submitted = executor.submit_array(tasks)
        except self._submitit.core.utils.FailedJobError as error:
            reason = f"sbatch refused the jobs: {' '.join(str(error).split())}"
            for job in jobs:
                update_record(job.folder, error=reason, error_time=time.time())
            raise UserError(reason) from error
        for task, handle in zip(tasks, submitted, strict=True):
            for job in task.jobs:
                update_record(job.folder, slurm_job=handle.job_id)
        return submitted[0].job_id.partition("_")[0]


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Replaces this process's environment during the block, since submitit passes it to sbatch and the jobs."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
