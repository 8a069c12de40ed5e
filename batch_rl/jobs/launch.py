"""Works out which of a launch's jobs are left to run, and starts them on this machine or on Slurm."""

import operator
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from batch_rl.config.load import LAUNCHES
from batch_rl.config.unread import refuse_unread
from batch_rl.console.progress import OnProgress
from batch_rl.console.wording import counted
from batch_rl.errors import UserError
from batch_rl.frames.native import slowness_note
from batch_rl.jobs._data import is_running
from batch_rl.jobs._local import run_locally
from batch_rl.jobs._plan import Findings, Plan
from batch_rl.jobs._sweep import combinations, repeats, stand_ins
from batch_rl.jobs.cost import Needs
from batch_rl.jobs.request import MAX_JOBS, Request
from batch_rl.jobs.resources import plan_slots
from batch_rl.jobs.slurm.options import SlurmOptions
from batch_rl.jobs.slurm.submission import Submission, not_queued
from batch_rl.runs.identity import run_folder
from batch_rl.runs.wandb_log import import_wandb, is_behind
from batch_rl.storage.files import output_file
from batch_rl.system.gpus import Gpus, find_gpus, refuse_fallback


class Launch:
    """Checks everything as it is built, and writes nothing until `run_here` or `submit`."""

    def __init__(self, request: Request, slurm: SlurmOptions | None, on_progress: OnProgress):
        self._request = request
        self.root = run_folder(request.root).root
        if request.wandb:
            import_wandb(request.wandb)
        plans = self._plan(on_progress)
        self._plans = list(plans.values())
        self.jobs = [job for plan in self._plans for job in plan.jobs]
        self._frozen = {path: text for plan in self._plans for path, text in plan.frozen.items()}
        self.num_envs = max(plan.config.runner.num_envs for plan in self._plans)
        self.unfinished = [job for job in self.jobs if not job.finished]
        self.todo = not_queued([job for job in self.unfinished if not is_running(job.folder)])
        cpu_only = all(plan.config.runner.compute_path == "sparse" for plan in self._plans)
        self._gpus = gpus = Gpus() if slurm else find_gpus()  # Slurm hands out its own.
        if self.todo and not (slurm or cpu_only or gpus.usable):
            refuse_fallback(gpus)
        # More jobs than fit are the user's risk on a GPU, but a TPU would only refuse the second.
        at_once = 1 if gpus.room and not gpus.ids else request.max_parallel
        self.slots = plan_slots(len(self.todo), self.num_envs, at_once, gpu=gpus.usable, room=gpus.room)
        on_gpu = slurm.gpus if slurm else gpus.usable
        notes = [
            note
            for plan in self._plans
            for note in (*plan.notes, slowness_note() if on_gpu else plan.cpu_note)
        ]
        notes += repeats({label: plan.effective_text for label, plan in plans.items()})
        refuse_unread(*(plan.checked for plan in self._plans))
        if request.wandb and (unsent := [job for job in self.jobs if job.finished and is_behind(job.folder)]):
            notes.append(
                f"Weights & Biases lacks iterations of {counted(len(unsent), 'finished run')}, which a launch skips. "
                f"A run's own training command sends them, as in: {shlex.join(unsent[0].by_hand)}"
            )
        self.notes = [note for note in dict.fromkeys([*notes, gpus.note]) if note]

    def _plan(self, on_progress: OnProgress) -> dict[str, Plan]:
        """Returns a checked plan for each combination of the sweep, keyed by its folder's name."""
        requests, like = combinations(self._request), stand_ins(self._request)
        findings = Findings()
        plans: dict[str, Plan] = {}
        for label in sorted(requests, key=lambda label: like[label] != label):  # The stand-ins come first.
            on_progress(len(plans) / len(requests), f"Checking {label or 'the jobs'}")
            try:
                plan = Plan(requests[label], label, self.root / LAUNCHES, findings, plans.get(like[label]))
            except UserError as error:
                raise UserError(f"In the sweep's {label}: {error}") if label else error from None
            if len(plan.jobs) * len(requests) > MAX_JOBS:
                raise UserError(f"That is more than the limit of {MAX_JOBS:,} jobs. Launch fewer at a time.")
            plans[label] = plan
        return {label: plans[label] for label in requests}

    def needs(self, on_progress: OnProgress) -> Needs:
        """Estimates what all the runs will take when finished."""
        total = Needs(0, 0, 0, 0)
        for part in (part for plan in self._plans for part in plan.needs()):
            total = Needs(*map(operator.add, total, part))
            on_progress(total.runs / len(self.jobs), "Estimating the disk space")
        return total

    def run_here(self) -> int:
        """Runs the jobs on this machine. Returns an exit status once all have ended."""
        _write_frozen(self._frozen if self.todo else {})
        return run_locally(self.jobs, self.todo, self.slots, self._gpus, self._request.max_retries)

    def submission(self, slurm: SlurmOptions) -> Submission:
        return Submission(self.root, self.todo, slurm, self.num_envs, self._request.max_retries)

    def submit(self, slurm: SlurmOptions) -> list[str]:
        """Submits the jobs to Slurm. Returns the id of each array."""
        submission = self.submission(slurm)
        if not shutil.which("sbatch"):
            raise UserError(
                "There is no sbatch here. Launch from a Slurm login node, or drop --executor=slurm."
            )
        _write_frozen(self._frozen | submission.frozen)
        return submission.submit()


def _write_frozen(files: Mapping[Path, str]) -> None:
    """Writes the config and the user's code as they are now, for the jobs to read whenever they start."""
    for path, text in files.items():
        with output_file(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
