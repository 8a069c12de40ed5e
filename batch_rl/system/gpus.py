"""Finds the GPUs that jobs can use, and sets how JAX treats them."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

_UNUSED = "An NVIDIA GPU is installed, but JAX has only the CPU. To use it: pip install 'jax[cuda12]'"


class Gpus(NamedTuple):
    usable: bool = False  # Whether JAX can compute on one.
    ids: tuple[str, ...] = ()  # The usable ones, as CUDA_VISIBLE_DEVICES names them.
    note: str | None = None  # What to tell the user, if one is installed and JAX cannot use it.


def find_gpus(*, expected: bool = False) -> Gpus:
    """Looks for GPUs without starting JAX in this process, where it would hold one.

    Asking JAX in another process takes seconds. So it is asked only if the driver or CUDA_VISIBLE_DEVICES
    lists a GPU, or if one is `expected`.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return Gpus()
    installed = _output_of("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(installed)).replace(" ", "").split(",")
    ids = tuple(name for name in visible if name and not name.startswith("-"))
    if (ids or expected) and _output_of(sys.executable, "-c", "import jax; print(jax.devices('gpu'))"):
        return Gpus(usable=True, ids=ids)
    return Gpus(note=_UNUSED if ids and installed else None)


def _output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    if not shutil.which(command[0]):
        return ""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if result.returncode else result.stdout


@contextlib.contextmanager
def jax_environment() -> Iterator[None]:
    """Sets the environment variables that JAX reads as it starts. Whatever the user has set stays."""
    wanted = {}
    if "xla_gpu_deterministic_ops" not in (flags := os.environ.get("XLA_FLAGS", "")):
        wanted["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
        # By default JAX takes 75% of a GPU's memory, and a second seed then fails to start.
        wanted["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)
