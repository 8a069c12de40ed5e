"""Sharing a GPU. The MPS daemon is NVIDIA's own, which starts without a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import as_flags, cli, wait_for
from pretend import given, needs_mps, pretend_gpus

from batch_rl import UserError
from batch_rl.replay import device
from batch_rl.system.gpus import RUNS_PER_DEVICE, Gpus
from batch_rl.system.mps import under_mps

BRIEF = as_flags(["Runner.num_iterations=1", "Runner.training_steps=20", "Runner.evaluation_steps=0"])


@pytest.fixture
def launch(tmp_path, monkeypatch):
    pretend_gpus(tmp_path / "gpus", monkeypatch)
    return lambda *flags: cli(
        "launch", f"--root={tmp_path / 'runs'}", "--gin_files=configs/cartpole.gin", *BRIEF, *flags
    )


def said_by_daemon(logs):
    (log,) = logs.glob("*/control.log")
    return log.read_text()


@needs_mps
@pytest.mark.slow
def test_jobs_are_clients_of_the_launchs_own_daemon_which_ends_with_it(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert launch("--seeds=1-2", "--max_parallel=2", "--mps") == 0
    first, second = map(given, sorted(tmp_path.glob("runs/CartPole-v1/*")))
    assert first == second and first[:2] == ["GPU-b", "True"] and not Path(first[2]).exists()
    assert "Exit with status 0" in said_by_daemon(tmp_path / "runs/.mps")


@needs_mps
def test_the_daemon_of_a_killed_launcher_ends_too(tmp_path):
    script = (
        "import os, pathlib, sys; from batch_rl.system.gpus import Gpus; from batch_rl.system.mps import under_mps\n"
        "with under_mps(Gpus(True, ('GPU-a',)), pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == -9
    wait_for(lambda: "Exit with status 0" in said_by_daemon(tmp_path))


def test_a_daemon_that_fails_says_why(tmp_path, monkeypatch):
    (tmp_path / "nvidia-cuda-mps-control").write_text("#!/bin/sh\necho No driver. >&2; exit 3\n")
    (tmp_path / "nvidia-cuda-mps-control").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with (
        pytest.raises(UserError, match=r"No driver\. It exited with status 3"),
        under_mps(Gpus(True, ("0",)), tmp_path),
    ):
        pass


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({"JAX_PLATFORMS": "cpu"}, [], "no NVIDIA GPU"),
        ({"PATH": "{gpus}"}, [], "no nvidia-cuda-mps-control on the PATH"),
        ({"CUDA_MPS_PIPE_DIRECTORY": "/theirs"}, [], "already use the MPS daemon"),
        ({}, ["--executor=slurm"], "Add --gpus=1"),
    ],
)
def test_mps_is_refused_where_it_cannot_work(launch, tmp_path, monkeypatch, variables, flags, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(gpus=tmp_path / "gpus"))
    with pytest.raises(UserError, match=message):
        launch("--mps", *flags)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        (
            "--max_parallel=2",
            "2 GPUs at once, with up to 1 run on each. For five runs to share one GPU, name it in",
        ),
        ("--max_parallel=5", "2 GPUs at once, with up to 3 runs on each. They take turns on it: add --mps"),
        ("--executor=slurm", "no GPU. For five runs to share one GPU, add --gpus=1 --runs_per_gpu=5 --mps."),
        (
            "--executor=slurm --gpus=1",
            "5 GPUs at once, with up to 1 run on each. For five runs to share one GPU, add",
        ),
        ("--executor=slurm --gpus=2 --max_parallel=2", "4 GPUs at once"),
        (
            "--executor=slurm --gpus=1 --runs_per_gpu=5 --mps",
            "1 GPU at once, with up to 5 runs on each, under MPS.",
        ),
    ],
)
def test_a_dry_run_says_how_many_gpus_it_will_hold(launch, tmp_path, monkeypatch, capsys, flags, line):
    monkeypatch.setenv("PATH", str(tmp_path / "gpus"))  # No cluster is asked.
    launch("--dry_run", *flags.split())
    assert f"It will hold {line}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("limit_mib", "expected_mib"), [(60_000, (30_000 + 600) / 2 / 5), (9_400, 9_000 / 2 / 5)]
)
def test_room_on_the_device_allows_for_other_processes(launch, monkeypatch, limit_mib, expected_mib):
    """The driver has 30,000 MiB left, and JAX uses 400 of the 1,000 that it has taken."""
    stats = {"bytes_limit": limit_mib << 20, "bytes_in_use": 400 << 20, "pool_bytes": 1000 << 20}
    monkeypatch.setattr(device.jax, "devices", lambda: [SimpleNamespace(memory_stats=lambda: stats)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b")
    monkeypatch.setenv(RUNS_PER_DEVICE, "5")
    assert device.device_budget(None) == expected_mib * 2**20


@needs_mps
def test_numbers_are_refused_where_they_may_name_another_gpu(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("SECOND_GPU", "T4")
    with pytest.raises(UserError, match="The GPUs differ, so name them by UUID"):
        launch("--dry_run", "--mps")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert not launch("--dry_run", "--mps")
