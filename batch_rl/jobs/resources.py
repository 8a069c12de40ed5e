"""The cores and memory that jobs share."""

from collections.abc import Sequence
from typing import NamedTuple

from batch_rl.system.machine import usable_cores, usable_memory

MEMORY_PER_RUN = 1_500_000_000  # Bytes, with a full replay.


def cores_needed(num_envs: int, *, gpu: bool) -> int:
    """Returns a run's cores: one for the loop, one per four emulators if there are several, and one for a GPU."""
    return 1 + (-(-num_envs // 4) if num_envs > 1 else 0) + gpu


class Slots(NamedTuple):
    parallel: int  # Jobs at once.
    cores: int  # Per job.


def plan_slots(
    jobs: int, num_envs: int, max_parallel: int | None, *, gpu: bool, room: Sequence[int] = ()
) -> Slots:
    """Decides how many jobs run at once, and on how many cores each. `room` is how many fit on each accelerator."""
    cores, needed = usable_cores(), cores_needed(num_envs, gpu=gpu)
    fitting = cores // needed
    # After only a few full rounds, a last one that leaves the machine mostly idle adds much to the time. So its jobs
    # join the other rounds, and all share the cores. Jobs on the CPU have less idle time to share, and the kernels'
    # threads spin as they wait for each other, so those do it only with one core each and one full round.
    rounds = jobs // fitting if fitting else 0
    if (gpu and 1 <= rounds <= 3) or (needed == 1 and rounds == 1):
        fitting = -(-jobs // rounds)
    fitting = min(fitting, usable_memory() // MEMORY_PER_RUN, sum(room) or jobs)
    parallel = max(1, min(jobs, max_parallel or fitting))
    return Slots(parallel, max(cores // parallel, min(cores, needed) if gpu else 1))
