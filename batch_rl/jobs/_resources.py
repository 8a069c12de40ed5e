"""The cores, memory and GPUs that jobs share."""

import os
import shutil
import subprocess
import sys
from typing import NamedTuple

from batch_rl.experiment._machine import usable_cores, usable_memory

MEMORY_PER_RUN = 1_500_000_000  # Bytes, with a full replay.


def cores_needed(num_envs: int, *, gpu: bool) -> int:
    """A core for the loop, one per four emulators if there are many, and one to feed a GPU."""
    return 1 + (-(-num_envs // 4) if num_envs > 1 else 0) + gpu


class Slots(NamedTuple):
    parallel: int  # Jobs at once.
    cores: int  # Per job.


def plan_slots(jobs: int, num_envs: int, max_parallel: int | None, *, gpu: bool) -> Slots:
    cores = usable_cores()
    fitting = min(cores // cores_needed(num_envs, gpu=gpu), usable_memory() // MEMORY_PER_RUN)
    parallel = max(1, min(jobs, max_parallel or fitting))
    return Slots(parallel, max(1, cores // parallel))


def jax_finds_gpu() -> bool:
    """Asks a JAX in another process, which lets go of the GPU when it ends."""
    probe = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def visible_gpus() -> list[str]:
    """The ids that CUDA_VISIBLE_DEVICES may name. Found without starting JAX, which would hold a GPU."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [name for name in listed.replace(" ", "").split(",") if name and not name.startswith("-")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return result.stdout.split() if result.returncode == 0 else []
