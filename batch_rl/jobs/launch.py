"""Works out which of a launch's jobs are left to run, and starts them on this machine or on Slurm."""

import shlex
from pathlib import Path

from batch_rl.dataset.files import output_file
from batch_rl.errors import UserError
from batch_rl.jobs import _sbatch
from batch_rl.jobs._local import is_running, run_locally
from batch_rl.jobs._plan import Plan
from batch_rl.jobs._sweep import combinations, repeats
from batch_rl.jobs.request import MAX_JOBS, Request
from batch_rl.jobs.resources import plan_slots
from batch_rl.jobs.slurm_options import SlurmOptions
from batch_rl.runs.identity import run_folder
from batch_rl.runs.wandb_log import import_wandb, is_behind
from batch_rl.system.gpus import Gpus, find_gpus
from batch_rl.system.wording import counted


class Launch:
    """Checks everything as it is built, and writes nothing until `run_here` or `submit`."""

    def __init__(self, request: Request, slurm: SlurmOptions | None):
        self._request = request
        self.root = run_folder(request.root).root
        if request.wandb:
            import_wandb(request.wandb)
        requests = combinations(request)
        self._plans: list[Plan] = []
        checked_subsets: set[tuple[Path, str]] = set()
        for label, one in requests.items():
            try:
                self._plans.append(Plan(one, label, self.root / ".launches", checked_subsets))
            except UserError as error:
                raise UserError(f"In the sweep's {label}: {error}") if label else error from None
            if len(self._plans[0].jobs) * len(requests) > MAX_JOBS:
                raise UserError(f"That is more than the limit of {MAX_JOBS:,} jobs. Launch fewer at a time.")
        self.jobs = [job for plan in self._plans for job in plan.jobs]
        self.num_envs = max(plan.config.runner.num_envs for plan in self._plans)
        self.unfinished = [job for job in self.jobs if not job.finished]
        self.todo = _sbatch.not_queued([job for job in self.unfinished if not is_running(job)])
        self._gpus = gpus = Gpus() if slurm else find_gpus()  # Slurm hands out its own.
        # More jobs than fit are the user's risk on a GPU, but a TPU would only refuse the second.
        at_once = 1 if gpus.room and not gpus.ids else request.max_parallel
        self.slots = plan_slots(len(self.todo), self.num_envs, at_once, gpu=gpus.usable, room=gpus.room)
        on_gpu = slurm.gpus if slurm else gpus.usable
        notes = [note for plan in self._plans for note in (*plan.notes, None if on_gpu else plan.cpu_note)]
        notes += repeats({label: plan.config.text for label, plan in zip(requests, self._plans, strict=True)})
        if request.wandb and (unsent := [job for job in self.jobs if job.finished and is_behind(job.folder)]):
            notes.append(
                f"Weights & Biases lacks iterations of {counted(len(unsent), 'finished run')}, which a launch skips. "
                f"A run's own training command sends them, as in: {shlex.join(unsent[0].by_hand)}"
            )
        self.notes = [note for note in dict.fromkeys([*notes, gpus.note]) if note]

    def needs(self) -> tuple[list[float], int]:
        """Estimates the bytes (low and high) and the number of files that all the runs will have when finished."""
        ranges, files = zip(*(plan.needs() for plan in self._plans), strict=True)
        return [sum(ends) for ends in zip(*ranges, strict=True)], sum(files)

    def run_here(self) -> int:
        """Runs the jobs on this machine. Returns an exit status once all have ended."""
        self._freeze()
        return run_locally(self.jobs, self.todo, self.slots, self._gpus, self._request.max_retries)

    def submission(self, slurm: SlurmOptions) -> _sbatch.Submission:
        return _sbatch.Submission(self.root, self.todo, slurm, self.num_envs, self._request.max_retries)

    def submit(self, slurm: SlurmOptions) -> list[str]:
        """Submits the jobs to Slurm. Returns the id of each array."""
        return self.submission(slurm).submit(before=self._freeze)

    def _freeze(self) -> None:
        """Writes the config and the user's code as they are now, for the jobs to read whenever they start."""
        for path, text in (entry for plan in self._plans for entry in plan.frozen.items() if self.todo):
            with output_file(path) as temporary:
                temporary.write_text(text, encoding="utf-8")
