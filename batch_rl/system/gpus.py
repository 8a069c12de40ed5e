"""Finds the accelerators that jobs can use, and sets how JAX treats them."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

RUNS_PER_DEVICE = "BATCH_RL_RUNS_PER_DEVICE"  # The launcher sets this to how many jobs share a device.
_UNUSED = (
    "An NVIDIA GPU is installed, but JAX has only the CPU. To use it: pip install 'jax[cuda13]', or for a driver "
    "older than 580, pip install 'jax[cuda12]'"
)
# Asking for "cuda" by name makes JAX say why it did not start.
_PROBE = "import jax; jax.default_backend() == 'cpu' and jax.devices('cuda'); print(jax.default_backend())"
_MIB_PER_RUN = 2048  # An estimate of the GPU memory that one run takes, including CUDA's overhead.


class Gpus(NamedTuple):
    usable: bool = False  # Whether JAX can compute on a GPU or a TPU.
    ids: tuple[str, ...] = ()  # The usable GPUs or MIG slices, as CUDA_VISIBLE_DEVICES names them.
    note: str | None = None  # What to tell the user, if a GPU is installed and JAX cannot use it.
    room: tuple[int, ...] = ()  # How many runs fit on each device. It is empty if that is not known.


def find_gpus(*, expected: bool = False) -> Gpus:
    """Looks for accelerators without starting JAX in this process, where it would hold one.

    Asking JAX in another process takes seconds. So it is asked only if the driver or CUDA_VISIBLE_DEVICES
    lists a GPU, if the TPU library is installed, or if a GPU is `expected`.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return Gpus()
    installed = _nvidia_smi("--query-gpu=uuid", "--format=csv,noheader").split()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(installed)).replace(" ", "").split(",")
    ids = tuple(name for name in visible if name and not name.startswith("-"))
    if not (ids or expected or importlib.util.find_spec("libtpu")):
        return Gpus()
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, check=False)
    if probe.returncode:
        reason = _reason(probe.stderr)
        note = f"CUDA failed to start, so JAX has only the CPU. JAX says: {reason}" if reason else _UNUSED
        return Gpus(note=note if (ids and installed) or (reason and (ids or expected)) else None)
    if probe.stdout.strip() == "tpu":
        # One process takes all of a host's chips, and locks the others out.
        return Gpus(usable=True, room=(1,))
    memory = _free_memory(ids)
    room = tuple(max(1, mib // _MIB_PER_RUN) for mib in memory.values() if mib is not None)
    return Gpus(usable=True, ids=tuple(memory), room=room if len(room) == len(memory) else ())


def _reason(stderr: str) -> str | None:
    """Returns the first error that JAX printed, skipping those that only say that its CUDA plugin is missing."""
    lines = stderr.strip().splitlines()
    errors = [line for line in lines if re.match(r"[\w.]*Error: ", line)] or lines[-1:]
    return next((line for line in errors if "Unknown backend" not in line), None)


def _free_memory(ids: Sequence[str]) -> dict[str, int | None]:
    """Returns the free MiB of each device, or None where that is not known.

    A GPU that is partitioned into MIG (Multi-Instance GPU) slices is replaced by its slices, since a job sees only
    one of them. A slice is counted at its full size.
    """
    devices: dict[str, dict[str, int | None]] = {}
    table = _nvidia_smi("--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits")
    for index, uuid, free in re.findall(r"^(\d+), *(\S+), *(\d+) *$", table, re.M):
        devices |= {name: {name: int(free)} for name in (index, uuid)}
    for index, uuid, below in re.findall(
        r"^GPU (\d+):.*UUID: (\S+)\)\n((?: +MIG .*\n?)+)", _nvidia_smi("-L"), re.M
    ):
        sizes = re.findall(r"\.(\d+)gb.*UUID: (\S+)\)", below)
        devices[index] = devices[uuid] = {name: 1024 * int(size) for size, name in sizes}
        devices |= {name: {name: mib} for name, mib in devices[uuid].items()}
    return {name: mib for given in ids for name, mib in devices.get(given, {given: None}).items()}


def _nvidia_smi(*arguments: str) -> str:
    """Runs nvidia-smi and returns its output, or "" if the program is missing or fails."""
    if not shutil.which("nvidia-smi"):
        return ""
    result = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False)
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
