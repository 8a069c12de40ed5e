"""The cores and memory of a Slurm job, on a node where no cgroup or affinity enforces them."""

import os
import sys

import psutil
import pytest
from helpers import run

from batch_rl.system import machine
from batch_rl.system.gpus import jax_environment


@pytest.fixture
def job(monkeypatch):
    def start(**variables):
        monkeypatch.setattr(machine, "core_ids", lambda: list(range(64)))
        monkeypatch.setattr(machine, "_cgroup_values", lambda *_: [])
        monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in variables.items()})

    return start


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({}, 64),
        ({"CPUS_PER_TASK": "2"}, 2),
        ({"CPUS_ON_NODE": "8", "CPUS_PER_TASK": "2"}, 8),
        ({"CPUS_ON_NODE": "8", "CPUS_PER_TASK": "2", "STEP_ID": "0"}, 2),
        ({"CPUS_ON_NODE": "128"}, 64),
        ({"CPUS_ON_NODE": "many"}, 64),
    ],
)
def test_cores(job, variables, cores):
    job(**variables)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    "variables",
    [
        {"MEM_PER_NODE": "400"},
        {"MEM_PER_CPU": "100", "CPUS_ON_NODE": "4"},
        {"MEM_PER_GPU": "200", "GPUS_ON_NODE": "2"},
    ],
)
def test_memory(job, monkeypatch, variables):
    job(**variables)
    used = psutil.Process().memory_info()._replace(rss=50 << 20)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
    assert machine.usable_memory() == 350 << 20
    os.environ[machine.RUNS_PER_HOST] = "2"
    assert machine.spare_memory() == 0.8 * (150 << 20)


@pytest.mark.parametrize(("launcher", "cores"), [("2", "8"), ("8", "2")])
def test_a_job_takes_its_own_number_of_threads_and_not_its_launchers(job, launcher, cores):
    job(CPUS_ON_NODE=launcher)
    with jax_environment():
        os.environ["SLURM_CPUS_ON_NODE"] = cores
        with jax_environment():
            assert os.environ["PJRT_NPROC"] == cores


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
@pytest.mark.slow
def test_xla_starts_a_thread_for_each_core_of_the_job():
    script = (
        "import jax, pathlib; from batch_rl.system.gpus import jax_environment\n"
        "with jax_environment(): jax.numpy.ones(3).block_until_ready()\n"
        "print(sum('XLAEigen' in name.read_text() for name in pathlib.Path('/proc/self/task').glob('*/comm')))"
    )
    assert run([sys.executable, "-c", script], env={**os.environ, "SLURM_CPUS_PER_TASK": "1"}).stdout == "1\n"
