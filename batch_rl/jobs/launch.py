"""A launch: which of its jobs are left to run, where they will run, and starting them."""

from batch_rl.jobs import _slurm
from batch_rl.jobs._local import is_running, run_locally
from batch_rl.jobs._plan import Plan
from batch_rl.jobs.request import Request
from batch_rl.jobs.resources import plan_slots
from batch_rl.jobs.slurm_options import SlurmOptions
from batch_rl.system.gpus import Gpus, find_gpus


class Launch:
    """Checks everything as it is built, and writes nothing until `run_here` or `submit`."""

    def __init__(self, request: Request, slurm: SlurmOptions | None):
        self._request = request
        self.plan = plan = Plan(request)
        self.num_envs = plan.config.runner.num_envs
        self.unfinished = [job for job in plan.jobs if not job.finished]
        self.todo = _slurm.not_queued([job for job in self.unfinished if not is_running(job)])
        self._gpus = Gpus() if slurm else find_gpus()  # Slurm hands out its own.
        self.slots = plan_slots(len(self.todo), self.num_envs, request.max_parallel, gpu=self._gpus.usable)
        on_gpu = slurm.gpus if slurm else self._gpus.usable
        notes = (*plan.config.notes, self._gpus.note, None if on_gpu else plan.cpu_note)
        self.notes = [note for note in notes if note]

    def run_here(self) -> int:
        """Runs the jobs on this machine. Returns an exit status once all have ended."""
        return run_locally(self.plan.jobs, self.todo, self.slots, self._gpus.ids, self._request.max_retries)

    def submit(self, slurm: SlurmOptions) -> str:
        """Submits the jobs to Slurm. Returns the id of their array."""
        return _slurm.submit(self.plan.root, self.todo, slurm, self.num_envs, self._request.max_retries)
