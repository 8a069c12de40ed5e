"""Finds the accelerators that jobs can use, and sets how JAX treats them."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from batch_rl.errors import UserError
from batch_rl.system.machine import allotted_cores

RUNS_PER_DEVICE = "BATCH_RL_RUNS_PER_DEVICE"  # The launcher sets this to how many jobs share a device.
# A copy of the PJRT_NPROC that batch_rl has set. It tells a job that this was its launcher's, and not the user's.
_OUR_THREADS = "BATCH_RL_XLA_THREADS"
_SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")  # Set if the job got any, however it asked.
_INSTALL = "pip install 'jax[cuda13]', or for a driver older than 580, pip install 'jax[cuda12]'"
_UNUSED = f"An NVIDIA GPU is installed, but JAX has only the CPU. To use it: {_INSTALL}"
# Asking for "cuda" by name makes JAX say why it did not start.
_PROBE = "import jax; jax.default_backend() == 'cpu' and jax.devices('cuda'); print(jax.default_backend())"
_MIB_PER_RUN = 2048  # An estimate of the GPU memory that one run takes, including CUDA's overhead.


class Gpus(NamedTuple):
    usable: bool = False  # Whether JAX can compute on a GPU or a TPU.
    ids: tuple[str, ...] = ()  # The usable GPUs or MIG slices, as CUDA_VISIBLE_DEVICES names them.
    note: str | None = None  # What to tell the user, if a GPU is installed and JAX cannot use it.
    room: tuple[int, ...] = ()  # How many runs fit on each device. It is empty if that is not known.
    failure: str | None = None  # JAX's own error, if it has CUDA's plugin and that failed to start.
    variables: Mapping[str, str] = {}  # What a job's environment needs besides, to use them.


def prefers_cpu(*choices: str | None) -> bool:
    """Whether any of these settings of JAX's platforms, such as "cuda,cpu", puts the CPU first."""
    return any(choice and choice.split(",")[0] == "cpu" for choice in choices)


def _cpu_was_chosen() -> bool:
    return prefers_cpu(os.environ.get("JAX_PLATFORMS"), os.environ.get("JAX_PLATFORM_NAME"))


def slurm_gave_gpus() -> bool:
    return any(map(os.environ.get, _SLURM_GPUS))


def _named(default: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES names, or `default` if it is not set."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(default)).replace(" ", "").split(",")
    # NoDevFiles is how Slurm says that there are none.
    return tuple(name for name in names if name not in ("", "NoDevFiles") and not name.startswith("-"))


def _was_given_one() -> bool:
    """Whether the launcher or Slurm gave this process an accelerator, and the user has not hidden it."""
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ and not _named()
    return not hidden and (RUNS_PER_DEVICE in os.environ or slurm_gave_gpus())


def why_unusable(gpus: Gpus) -> str:
    """Returns a sentence on why JAX has no GPU."""
    if gpus.failure:
        return f"JAX says: {gpus.failure.rstrip('.')}."
    if _cpu_was_chosen():
        return "It was told to use the CPU, so unset JAX_PLATFORMS."
    if gpus.usable:
        return "CUDA failed in this process, and has worked in another since. JAX's own error is above."
    return f"It knows no back end called cuda. To add it: {_INSTALL}."


def refuse_fallback(gpus: Gpus) -> None:
    """Raises UserError if work that is about to start on the CPU was meant for a GPU. `gpus` is from `find_gpus`.

    JAX falls back to the CPU with no more than a log message, and a run then takes days. A GPU was meant if the
    launcher or Slurm gave one, if CUDA_VISIBLE_DEVICES names one that exists, or if JAX tried CUDA and failed.
    """
    meant = gpus.failure or _was_given_one() or (_named() and (gpus.note or gpus.usable))
    if meant and not _cpu_was_chosen():
        raise UserError(
            f"There is a GPU to run on, but JAX has only the CPU. {why_unusable(gpus)} "
            "To run on the CPU all the same, set JAX_PLATFORMS=cpu."
        )


def find_gpus(*, expected: bool = False) -> Gpus:
    """Looks for accelerators without starting JAX in this process, where it would hold one.

    Asking JAX in another process takes seconds. So it is asked only if the driver or CUDA_VISIBLE_DEVICES
    lists a GPU, if the TPU library is installed, or if a GPU is `expected`.
    """
    if _cpu_was_chosen():
        return Gpus()
    installed = _installed()
    ids, expected = _named(installed), expected or _was_given_one()
    if not (ids or expected or importlib.util.find_spec("libtpu")):
        return Gpus()
    command = [sys.executable, "-P", "-c", _PROBE]
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if probe.returncode:
        if (ids or expected) and (reason := _reason(probe.stderr)):
            note = f"CUDA failed to start, so JAX has only the CPU. JAX says: {reason}"
            return Gpus(note=note, failure=reason)
        return Gpus(note=_UNUSED if ids and installed else None)
    if probe.stdout.strip() == "tpu":
        # One process takes all of a host's chips, and locks the others out.
        return Gpus(usable=True, room=(1,))
    memory = _free_memory(ids)
    room = tuple(max(1, mib // _MIB_PER_RUN) for mib in memory.values() if mib is not None)
    return Gpus(usable=True, ids=tuple(memory), room=room if len(room) == len(memory) else ())


def _installed() -> list[str]:
    """Returns the UUID of each GPU, in the order of their numbers."""
    return _nvidia_smi("--query-gpu=uuid", "--format=csv,noheader").split()


def uuids(ids: Sequence[str]) -> tuple[str, ...]:
    """Names the GPUs that are given by their number by their UUID instead."""
    by_number = {str(number): uuid for number, uuid in enumerate(_installed())}
    return tuple(by_number.get(name, name) for name in ids)


def numbers_are_ambiguous(ids: Sequence[str]) -> bool:
    """Whether CUDA may take one of these numbers for another GPU than the driver does. It counts the fastest first."""
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or not any(map(str.isdecimal, ids)):
        return False
    return len(set(_nvidia_smi("--query-gpu=name", "--format=csv,noheader").splitlines())) > 1


def free_gpu_memory() -> int | None:
    """Returns the bytes that no process has taken on this process's GPU, or None if the driver does not say."""
    mib = next(iter(_free_memory(_named(["0"])[:1]).values()), None)
    return None if mib is None else mib << 20


def gpu_utilisation() -> float | None:
    """Returns the share of the last second or so in which this process's GPU ran a kernel, if the driver says."""
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"
    percent = _nvidia_smi(*query, *(f"--id={name}" for name in _named(["0"])[:1])).strip()
    return int(percent) / 100 if percent.isdecimal() else None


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
    sliced = re.findall(r"^GPU (\d+):.*UUID: (\S+)\)\n((?: +MIG .*\n?)+)", _nvidia_smi("-L"), re.M)
    for index, uuid, below in sliced:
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
    if os.environ.get("PJRT_NPROC") == os.environ.get(_OUR_THREADS):
        # XLA would start a thread for every core that it may run on.
        wanted["PJRT_NPROC"] = wanted[_OUR_THREADS] = str(allotted_cores())
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)
