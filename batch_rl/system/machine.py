"""The cores, memory and library versions that this process has."""

import ctypes
import functools
import importlib.metadata
import math
import os
import platform
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

RUNS_PER_HOST = "BATCH_RL_RUNS_PER_HOST"  # The launcher sets this to how many jobs share the host's memory.
CORES_PER_RUN = "BATCH_RL_CORES_PER_RUN"  # The launcher sets this to a job's share of the cores.
_LIBRARIES = ("batch_rl", "jax", "jaxlib", "flax", "optax", "numpy", "ale-py", "deflate")
_LARGEST_KEPT = 32 << 20  # Bytes. By default, glibc returns any larger freed block to the system.
_THREAD_HEAP = (
    64 << 20
)  # Bytes. A thread's memory comes in heaps of this size, each unmapped once it is empty.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.


def core_ids() -> list[int]:
    """Returns the cores that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _count_in(variable: str) -> int:
    """Returns the whole number in an environment variable, or 0 if it holds none."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _slurm_cores() -> int:
    """Returns the cores that Slurm gave this task or job script, or 0 outside a job."""
    per_task, on_node = _count_in("SLURM_CPUS_PER_TASK"), _count_in("SLURM_CPUS_ON_NODE")
    # A job script has the cores of all of its tasks, and a step that srun started has only its own.
    return (per_task or on_node) if "SLURM_STEP_ID" in os.environ else (on_node or per_task)


def _slurm_memory() -> int:
    """Returns the bytes that Slurm gave this job on this node, or 0 if it set no limit."""
    return 2**20 * (
        _count_in("SLURM_MEM_PER_NODE")
        or _count_in("SLURM_MEM_PER_CPU") * _slurm_cores()
        or _count_in("SLURM_MEM_PER_GPU") * _count_in("SLURM_GPUS_ON_NODE")
    )


def allotted_cores() -> int:
    """Returns how many cores this process was given, which is the size of XLA's pool of threads.

    That may be fewer than it can run on, since neither Slurm nor the launcher always pins a job to its cores.
    """
    return min(count for count in (len(core_ids()), _slurm_cores(), _count_in(CORES_PER_RUN)) if count)


def _cgroup_values(v2_names: Sequence[str], v1_controller: str, *v1_names: str) -> list[list[str]]:
    """Reads the named control files of this process's cgroup, and of each cgroup above it.

    Returns the files' words, as one list per cgroup. Versions 1 and 2 of cgroups name the files differently.
    """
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
                names = v1_names if controllers else v2_names
                found.append([word for name in names for word in (folder / name).read_text().split()])
            except OSError:
                continue
    return found


def usable_cores() -> int:
    """Returns how many cores this process can keep busy, given those allotted to it and any cgroup quota."""
    quotas = _cgroup_values(["cpu.max"], "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdecimal()]
    return max(1, min([allotted_cores(), *limits]))


def usable_memory() -> int:
    """Returns how many more bytes this process can allocate, given the free memory and any cgroup or Slurm limit."""
    free = [psutil.virtual_memory().available]
    if given := _slurm_memory():
        # Without cgroups, nothing counts the job's memory. Its runs are taken to be as large as this one.
        free.append(max(0, given - psutil.Process().memory_info().rss * _runs_per_host()))
    files = ["memory.max", "memory.stat"], "memory", "memory.limit_in_bytes", "memory.stat"
    for limit, *words in _cgroup_values(*files):
        if limit.isdecimal():
            # Cached files count towards the limit too, but the kernel evicts them when memory is needed.
            used = dict(zip(words[::2], words[1::2], strict=True))
            free.append(max(0, int(limit) - int(used.get("anon", used.get("total_rss", 0)))))
    return min(free)


def _runs_per_host() -> int:
    return _count_in(RUNS_PER_HOST) or 1


def spare_memory() -> float:
    """Returns the bytes that this run may fill with frames, which is 80% of its share of the free memory."""
    return 0.8 * usable_memory() / _runs_per_host()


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


def nameless_file() -> int:
    """Returns the descriptor of an empty file that processes can map as shared memory.

    The file has no name, so nothing is left behind when those processes are killed.
    """
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return os.memfd_create("batch_rl")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def reuse_large_blocks(size: int) -> None:
    """Makes glibc reuse freed blocks of up to `size` bytes, for a program that allocates one at every update.

    By default glibc keeps no block above 32 MB, and the page faults of new ones can take a fifth of a run's time.
    """
    if size > _LARGEST_KEPT and platform.libc_ver()[0] == "glibc":
        for option, value in (
            (_M_MMAP_THRESHOLD, size),
            (_M_TRIM_THRESHOLD, 2 * size),
            (_M_TOP_PAD, _THREAD_HEAP),
        ):
            ctypes.CDLL(None).mallopt(option, min(value, 2**31 - 1))
