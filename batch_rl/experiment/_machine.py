"""What this machine offers. Loads JAX only in the functions that describe its devices."""

import functools
import importlib.metadata
import math
import os
import platform
import shutil
import sys
from pathlib import Path
from typing import Any

import psutil

UNUSED_GPU = "An NVIDIA GPU is installed, but JAX has only the CPU. To use it: pip install 'jax[cuda12]'"
_LIBRARIES = ("batch_rl", "jax", "jaxlib", "flax", "optax", "numpy", "ale-py", "deflate")


def core_ids() -> list[int]:
    """The cores that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _cgroup_values(v2_name: str, v1_controller: str, *v1_names: str) -> list[list[str]]:
    """The words in a control file, for this process's cgroup and each one above it."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and v1_controller not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            folder = Path("/sys/fs/cgroup", controllers, level.relative_to("/"))
            try:
                names = v1_names if controllers else (v2_name,)
                found.append([word for name in names for word in (folder / name).read_text().split()])
            except OSError:
                continue
    return found


def usable_cores() -> int:
    """How many cores this process can keep busy, given its affinity and any cgroup quota."""
    quotas = _cgroup_values("cpu.max", "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdecimal()]
    return max(1, min([len(core_ids()), *limits]))


def usable_memory() -> int:
    """Bytes that new work may take, given what is free and any cgroup limit."""
    limits = _cgroup_values("memory.max", "memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(int(limit) for (limit,) in limits if limit.isdecimal())])


@functools.cache
def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines often hide the model, but not these numbers.
    numbers = f" ({fields['cpu family']}/{fields['model']})" if {"cpu family", "model"} <= set(fields) else ""
    return fields["model name"] + numbers


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "unknown"
    return versions


def describe_platform(compute_path: str) -> dict[str, Any]:
    """All that a run's bytes depend on, besides its config."""
    import jax

    from batch_rl import kernels

    return {
        "cpu": cpu_name(),
        "cores": len(core_ids()),
        "device": jax.devices()[0].device_kind,
        "compute_path": f"sparse ({kernels.instruction_set()})" if compute_path == "sparse" else compute_path,
        **library_versions(),
    }


def unused_gpu_note() -> str | None:
    import jax

    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or os.environ.get("JAX_PLATFORMS") == "cpu"
    installed = Path("/dev/nvidia0").exists() or (shutil.which("nvidia-smi") and Path("/dev/dxg").exists())
    if installed and not hidden and jax.default_backend() == "cpu":
        return UNUSED_GPU
    return None


def prepare_jax() -> None:
    """Sets what must be set before JAX starts, and leaves alone whatever the user has set."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_gpu_deterministic_ops" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    # By default JAX takes 75% of a GPU's memory, and a second seed then fails to start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
