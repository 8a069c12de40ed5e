"""Works out which of a launch's jobs are left to run, and starts them on this machine or on Slurm."""

import operator
import shlex
from collections.abc import Mapping

from batch_rl.config.unread import refuse_unread
from batch_rl.console.progress import progress
from batch_rl.console.wording import counted
from batch_rl.errors import UserError
from batch_rl.frames.native import slowness_note
from batch_rl.jobs._data import is_running
from batch_rl.jobs._draft import Findings
from batch_rl.jobs._frozen import FrozenFiles
from batch_rl.jobs._local import run_locally
from batch_rl.jobs._plan import Plan, make_plan
from batch_rl.jobs._sweep import combinations, repeats
from batch_rl.jobs.cost import Needs
from batch_rl.jobs.request import Request
from batch_rl.jobs.resources import plan_slots
from batch_rl.jobs.slurm.options import SlurmOptions
from batch_rl.jobs.slurm.submission import Submission, not_queued
from batch_rl.runs.identity import run_folder
from batch_rl.runs.wandb_log import import_wandb, is_behind
from batch_rl.system.gpus import Gpus, find_gpus, refuse_fallback


class Launch:
    """Checks everything as it is built, and writes nothing until its jobs are started."""

    def __init__(self, request: Request, slurm: SlurmOptions | None):
        self._request = request
        self.root = run_folder(request.root).root
        if request.wandb:
            import_wandb(request.wandb)
        self._frozen = FrozenFiles(self.root)
        labelled = self._plan()
        self._plans = list(labelled.values())
        self.jobs = [job for plan in self._plans for job in plan.jobs]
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
        self.notes = self._notes(labelled, on_gpu=bool(slurm.gpus) if slurm else gpus.usable)
        refuse_unread(*(plan.trainer.config for plan in self._plans))

    def _plan(self) -> dict[str, Plan]:
        """Returns a checked plan for each combination of the sweep, keyed by its folder's name."""
        sweep, findings = combinations(self._request), Findings()
        plans: dict[str, Plan] = {}
        for one in sorted(sweep, key=lambda one: one.stand_in != one.label):  # The stand-ins come first.
            progress(len(plans) / len(sweep), f"Checking {one.label or 'the jobs'}")
            try:
                plans[one.label] = make_plan(one, findings, self._frozen, plans.get(one.stand_in), len(sweep))
            except UserError as error:
                raise UserError(f"In the sweep's {one.label}: {error}") if one.label else error from None
        return {one.label: plans[one.label] for one in sweep}

    def _notes(self, plans: Mapping[str, Plan], on_gpu: bool) -> list[str]:
        notes: list[str | None] = []
        for plan in plans.values():
            notes += [*plan.notes, slowness_note() if on_gpu else plan.trainer.policy.compute.note]
        notes += repeats({label: plan.effective_text for label, plan in plans.items()})
        if self._request.wandb and (
            unsent := [job for job in self.jobs if job.finished and is_behind(job.folder)]
        ):
            notes.append(
                f"Weights & Biases lacks iterations of {counted(len(unsent), 'finished run')}, which a launch skips. "
                f"A run's own training command sends them, as in: {shlex.join(unsent[0].by_hand)}"
            )
        return [note for note in dict.fromkeys([*notes, self._gpus.note]) if note]

    def needs(self) -> Needs:
        """Estimates what all the runs will take when finished."""
        total = Needs(0, 0, 0, 0)
        for part in (part for plan in self._plans for part in plan.needs()):
            total = Needs(*map(operator.add, total, part))
            progress(total.runs / len(self.jobs), "Estimating the disk space")
        return total

    def run_here(self) -> int:
        """Runs the jobs on this machine. Returns an exit status once all have ended."""
        if self.todo:
            self._frozen.write()
        return run_locally(self.jobs, self.todo, self.slots, self._gpus, self._request.max_retries)

    def submission(self, slurm: SlurmOptions) -> Submission:
        """Returns the jobs that are left as Slurm's job arrays, to be shown or submitted."""
        return Submission(self.root, self.todo, self._frozen, slurm, self.num_envs, self._request.max_retries)
