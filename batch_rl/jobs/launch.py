"""Works out which of a launch's jobs are left to run, and starts them on this machine or on Slurm."""

import contextlib
import functools
import shlex
import sys
import time

import numpy as np
from rich.live import Live
from rich.text import Text

from batch_rl.config.unread import refuse_unread
from batch_rl.console.output import say
from batch_rl.console.progress import tracked
from batch_rl.console.wording import counted, format_bytes, format_range
from batch_rl.errors import UserError
from batch_rl.frames.native import slowness_note
from batch_rl.jobs._data import is_running
from batch_rl.jobs._frozen import FrozenFiles
from batch_rl.jobs._plan import make_plans
from batch_rl.jobs._supervisor import Supervisor
from batch_rl.jobs._sweep import note_on_repeats
from batch_rl.jobs.cost import count_files
from batch_rl.jobs.request import Request
from batch_rl.jobs.resources import plan_slots
from batch_rl.jobs.slurm.options import SlurmOptions
from batch_rl.jobs.slurm.submission import Submission, not_queued
from batch_rl.jobs.status import format_table, read_state
from batch_rl.runs.identity import run_folder
from batch_rl.runs.wandb_log import import_wandb, is_behind
from batch_rl.system.gpus import Gpus, find_gpus, refuse_fallback
from batch_rl.system.mps import MOST_CLIENTS, MPS_LOGS, check_mps, under_mps
from batch_rl.system.signals import stop_on_signals

_PLAIN_SECONDS = 60  # The time between tables when the output is not a terminal.


class Launch:
    """Checks everything as it is built, and writes nothing until `start`. Without `slurm`, the jobs run here."""

    def __init__(self, request: Request, slurm: SlurmOptions | None):
        self._request, self._slurm = request, slurm
        self._root = run_folder(request.root).root
        if request.wandb:
            import_wandb(request.wandb)
        self._frozen = FrozenFiles(self._root)
        self._plans = plans = make_plans(request, self._frozen)
        self._jobs = [job for plan in plans for job in plan.jobs]
        self._todo = not_queued(
            [job for job in self._jobs if not job.finished and not is_running(job.folder)]
        )
        self._num_envs = max(plan.config.runner.num_envs for plan in plans)
        cpu_only = all(plan.config.runner.compute_path == "sparse" for plan in plans)
        self._gpus = gpus = Gpus() if slurm else find_gpus()  # Slurm hands out its own.
        if self._todo and not (slurm or cpu_only or gpus.usable):
            refuse_fallback(gpus)
        if request.mps:
            self._check_mps()
        # More jobs than fit are the user's risk on a GPU, but a TPU would only refuse the second.
        at_once = 1 if gpus.room and not gpus.ids else request.max_parallel
        room = [min(runs, MOST_CLIENTS) for runs in gpus.room] if request.mps else gpus.room
        self._slots = plan_slots(len(self._todo), self._num_envs, at_once, gpu=gpus.usable, room=room)
        self.summary = "\n".join([self._counts(), *(f"Note: {note}" for note in self._notes())])
        refuse_unread(*(plan.trainer.config for plan in plans))

    def _check_mps(self) -> None:
        """Refuses --mps where it cannot work. Only a Slurm job itself can see what its node has."""
        if not self._slurm:
            check_mps(self._gpus)
        elif not self._slurm.gpus:
            raise UserError("--mps needs jobs with a GPU. Add --gpus=1 --runs_per_gpu=5, or drop --mps.")

    def _gpus_held(self) -> str:
        """Returns a line on the most GPUs that the launch will hold, and on how runs can share one."""
        if slurm := self._slurm:
            jobs = -(-len(self._todo) // slurm.runs_per_task)
            held = min(jobs, slurm.max_parallel or jobs) * slurm.gpus
            each = min(slurm.runs_per_gpu, -(-len(self._todo) // max(1, slurm.gpus)))
            to_share = "add --runs_per_gpu=5 --mps" if slurm.gpus else "add --gpus=1 --runs_per_gpu=5 --mps"
        else:
            held = min(self._slots.parallel, len(self._gpus.ids))
            each = -(-self._slots.parallel // max(1, held))
            to_share = "name it in CUDA_VISIBLE_DEVICES, and add --max_parallel=5 --mps" if held else ""
        if not held:
            line = "It will hold no GPU"
        else:
            line = f"It will hold {counted(held, 'GPU')} at once, with up to {counted(each, 'run')} on each"
        if held and each > 1 and self._request.mps:
            return f"{line}, under MPS."
        if held and each > 1:
            return f"{line}. They take turns on it: add --mps to let them compute at the same time."
        return f"{line}. For five runs to share one GPU, {to_share}." if to_share else f"{line}."

    def _counts(self) -> str:
        jobs, finished, todo = len(self._jobs), sum(job.finished for job in self._jobs), len(self._todo)
        where = f"{self._slots.parallel} at a time, on {counted(self._slots.cores, 'core')} each"
        if slurm := self._slurm:
            cpus = counted(slurm.cpus_per_task(self._num_envs), "CPU")
            where = f"on Slurm, {slurm.runs_per_task} per job of {cpus} and {counted(slurm.gpus, 'GPU')}"
        counts = f"{finished} finished, {jobs - finished - todo} already queued or running, {todo} to run"
        return f"{counted(jobs, 'run')} under {self._root}: {counts}" + (f", {where}" if todo else "")

    def _notes(self) -> list[str]:
        on_gpu = self._slurm.gpus if self._slurm else self._gpus.usable
        notes: list[str | None] = []
        with_scope = functools.cache(self._with_scope)  # It reads every plan, and many share a note.
        for plan in self._plans:
            notes += map(with_scope, plan.config_notes)
            notes += [*plan.notes, slowness_note() if on_gpu else plan.trainer.policy.compute.note]
        notes.append(note_on_repeats({plan.label: plan.experiment for plan in self._plans}))
        unsent = [job for job in self._jobs if self._request.wandb and job.finished and is_behind(job.folder)]
        if unsent:
            notes.append(
                f"Weights & Biases lacks iterations of {counted(len(unsent), 'finished run')}, which a launch skips. "
                f"A run's own training command sends them, as in: {shlex.join(unsent[0].by_hand)}"
            )
        return [note for note in dict.fromkeys([*notes, self._gpus.note]) if note]

    def _with_scope(self, note: str) -> str:
        """Names a combination of the sweep that a note on the config is about, unless it is about all."""
        labels = [plan.label for plan in self._plans if note in plan.config_notes]
        return note if len(labels) == len(self._plans) else f"{note} One such run is in {labels[0]}."

    def dry_run(self) -> None:
        """Prints the jobs that are left, any script for Slurm, and the GPUs and disk space that the runs will take."""
        for job in self._todo:
            print(f"{job.name}: {shlex.join(job.by_hand)}")
        if self._slurm and self._todo:
            self._submission(self._slurm).dry_run()
        if self._todo:
            print(self._gpus_held())
        runs = [(plan, draft) for plan in self._plans for draft in plan.drafts]
        sizes = [plan.disk_range(draft) for plan, draft in tracked(runs, "Estimating the disk space")]
        size = format_range(np.sum(sizes, axis=0), format_bytes)
        files = sum(count_files(draft.config, offline=draft.request.offline) for _, draft in runs)
        print(f"Estimate for {counted(len(runs), 'run')} when finished: {size} of disk, in {files:,} files")

    def start(self) -> int:
        """Submits the jobs to Slurm, or runs them here until all have ended. Returns an exit status."""
        if not self._slurm:
            with under_mps(
                self._gpus, self._root / MPS_LOGS if self._request.mps and self._todo else None
            ) as gpus:
                return self._run_here(gpus)
        if self._todo:
            arrays = self._submission(self._slurm).submit()
            say(
                f"Submitted Slurm job{'s' if len(arrays) > 1 else ''} {', '.join(arrays)}. "
                f"To follow the runs: batch-rl status {shlex.quote(str(self._root))}"
            )
        return 0

    def _submission(self, slurm: SlurmOptions) -> Submission:
        return Submission(self._root, self._todo, self._frozen, slurm, self._num_envs, self._request)

    def _run_here(self, gpus: Gpus) -> int:
        if self._todo:
            self._frozen.write()
        for job in self._todo:
            job.mark_launched()
        supervisor = Supervisor(self._todo, self._slots, gpus, self._request.max_retries)
        live = Live(auto_refresh=False, transient=True) if sys.stdout.isatty() else None
        due = time.monotonic() + (0 if live else _PLAIN_SECONDS / 4)

        def on_poll() -> None:
            nonlocal due
            stop.check()
            if time.monotonic() < due:
                return
            if live:
                table = self._table(max(1, live.console.height - 4))
                live.update(Text(table, no_wrap=True, overflow="ellipsis"), refresh=True)
            else:
                say(self._table(20) + "\n")
            due = time.monotonic() + (1 + len(self._jobs) / 100 if live else _PLAIN_SECONDS)

        with stop_on_signals() as stop, live or contextlib.nullcontext():
            supervisor.run(on_poll)
        say(self._table())
        for job in supervisor.stopped:
            say(f"{job.name} was stopped by a signal. Launch again to resume it.", error=True)
        for job, reason in supervisor.failed.items():
            times = f" {supervisor.tries[job]} times" if supervisor.tries[job] > 1 else ""
            log = f"\n  Log: {job.log}" if supervisor.tries[job] else ""
            say(f"{job.name} failed{times}: {reason}{log}", error=True)
        return int(bool(supervisor.failed or supervisor.stopped))

    def _table(self, max_rows: int | None = None) -> str:
        return format_table([read_state(job.folder, job.name) for job in self._jobs], max_rows)
