"""Writes job scripts for a launch's jobs, and submits them from the login node as job arrays."""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from batch_rl.console.wording import counted
from batch_rl.errors import UserError
from batch_rl.jobs._frozen import FrozenFiles
from batch_rl.jobs._job import Job, read_record, update_record
from batch_rl.jobs.request import Request
from batch_rl.jobs.slurm._task import Task
from batch_rl.jobs.slurm.commands import ask, max_array_size, queued_jobs
from batch_rl.jobs.slurm.options import SlurmOptions
from batch_rl.storage.records import to_fields
from batch_rl.system.mps import MPS_LOGS
from batch_rl.usercode.modules import same_batch_rl


def not_queued(jobs: Sequence[Job]) -> list[Job]:
    """Leaves out the jobs that an earlier launch has in Slurm's queue."""
    ids = {job: read_record(job.folder).slurm_job for job in jobs}
    queued = queued_jobs() if any(ids.values()) and shutil.which("squeue") else set()
    return [job for job in jobs if ids[job] not in queued]


class Submission:
    """Packs the jobs into as few arrays as the cluster allows. Building it checks them, and writes nothing."""

    def __init__(
        self,
        root: Path,
        jobs: Sequence[Job],
        frozen: FrozenFiles,
        options: SlurmOptions,
        num_envs: int,
        request: Request,
    ):
        if not str(root).isprintable() or re.search(r"[%\\'\"]", str(root)):
            raise UserError(
                f"Slurm cannot log under {str(root)!r}. Choose a --root with no %, quote or backslash in it."
            )
        self._logs, self._frozen, self._options = root / ".slurm", frozen, options
        self._sbatch = options.for_sbatch(num_envs)
        size, usable = options.runs_per_task, 60 * options.minutes - options.warning_seconds
        groups = (jobs[i : i + size] for i in range(0, len(jobs), size))
        mps_logs = str(root / MPS_LOGS) if request.mps else None
        tasks = [Task(group, options.gpus, request.max_retries, usable, mps_logs) for group in groups]
        limit = max_array_size()
        arrays = (tasks[i : i + limit] for i in range(0, len(tasks), limit))
        # Each is keyed by the file from which the nodes read its tasks.
        self._arrays = {frozen.add("tasks", ".json", json.dumps(to_fields(array))): array for array in arrays}

    def _script(self, tasks_file: Path, after: str | None = None) -> str:
        count, options = len(self._arrays[tasks_file]), dict(self._sbatch)
        options["output"] = str(self._logs / f"{'%A_%a' if count > 1 else '%j'}_0_log.out")
        if count > 1:  # One task is an ordinary job, since a cluster may allow no arrays.
            options["array"] = f"0-{count - 1}%{min(count, self._options.max_parallel or count)}"
        if after and self._options.max_parallel:  # Each array has its own cap, so they take turns.
            options["dependency"] = f"afterany:{after}"
        # The job may start without these, if the user has set sbatch's --export.
        exports = same_batch_rl() if "export" in options else {}
        # From Slurm 22.05 on, srun does not inherit --cpus-per-task. It does inherit --export, and would then drop
        # what the script has set. It also inherits a user's --ntasks, and would start each run that many times.
        srun = ["srun", "--unbuffered", "--export=ALL", "--nodes=1", "--ntasks=1"]
        srun += [f"--{name}={options[name]}" for name in ("cpus-per-task", "output")]
        lines = [
            "#!/bin/bash",
            *(_directive(name, value) for name, value in sorted(options.items())),
            "",
            *(f"export {name}={shlex.quote(value)}" for name, value in exports.items()),
            *self._options.setup,
            shlex.join([*srun, sys.executable, "-u", "-m", "batch_rl.jobs.slurm._task", str(tasks_file)]),
        ]
        return "\n".join(lines) + "\n"

    def dry_run(self) -> None:
        """Prints the first array's script, and asks sbatch whether it would accept that."""
        script = self._script(next(iter(self._arrays)))
        print(f"\nThe script, for {counted(len(self._arrays), 'job array')}:\n{script}")
        if has_sbatch := shutil.which("sbatch"):
            self._send(script, "--test-only")
        print("sbatch accepts it." if has_sbatch else "There is no sbatch here to check it.")

    def submit(self) -> list[str]:
        """Submits the arrays, and returns their ids."""
        if not shutil.which("sbatch"):
            raise UserError(
                "There is no sbatch here. Launch from a Slurm login node, or drop --executor=slurm."
            )
        self._frozen.write()
        self._logs.mkdir(exist_ok=True)
        ids: list[str] = []
        for tasks_file, tasks in self._arrays.items():
            jobs = [job for task in tasks for job in task.jobs]
            for job in jobs:
                job.mark_launched()
            try:
                answer = self._send(self._script(tasks_file, after=ids[-1] if ids else None))
                if not (match := re.search(r"\bjob (\d+)", answer)):
                    raise UserError(f"sbatch named no job in its answer, {answer!r}.")
            except UserError as error:
                for job in jobs:
                    job.mark_failed(str(error))
                raise
            ids.append(match[1])
            for number, task in enumerate(tasks):
                for job in task.jobs:
                    update_record(job.folder, slurm_job=f"{ids[-1]}_{number}" if len(tasks) > 1 else ids[-1])
        return ids

    def _send(self, script: str, *flags: str) -> str:
        try:
            return ask("sbatch", *flags, script=script, options=self._sbatch)
        except UserError as error:
            raise UserError(f"sbatch refused the jobs: {error}") from None


def _directive(name: str, value: str | int) -> str:
    """Returns an option's line of the script. sbatch reads quotes as a shell does, but backslashes also inside them."""
    quoted = shlex.quote(str(value)).replace("\\", "\\\\")
    return f"#SBATCH --{name}" if value is True else f"#SBATCH --{name}={quoted}"
