"""The GPU probe, against stand-ins for the driver's tool and for a Python whose JAX has a GPU."""

import os
import sys

import jax
import pytest
from helpers import TINY, cli, run, train, train_command

from batch_rl import UserError
from batch_rl.agents.compute import choose_compute
from batch_rl.system.gpus import RUNS_PER_DEVICE, Gpus, find_gpus, jax_environment


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(driver, jax, **environment):
        """`jax` is whether it has a GPU, or a script for what it answers."""
        answer = {True: "echo gpu", False: "exit 1"}.get(jax, jax)
        scripts = {"nvidia-smi": driver, "python": f"touch {tmp_path}/asked; {answer}"}
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
        for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return build


TWO, BROKEN = "echo GPU-a; echo GPU-b", "echo The driver is not running; exit 9"


@pytest.mark.parametrize(
    ("driver", "environment", "ids"),
    [
        (TWO, {}, ("GPU-a", "GPU-b")),
        (TWO, {"CUDA_VISIBLE_DEVICES": "1, 3"}, ("1", "3")),
        (TWO, {"CUDA_VISIBLE_DEVICES": ""}, ()),
        (TWO, {"CUDA_VISIBLE_DEVICES": "-1"}, ()),
        (TWO, {"JAX_PLATFORMS": "cpu"}, ()),
        (BROKEN, {}, ()),
    ],
)
def test_jax_is_asked_only_if_a_gpu_is_visible(machine, tmp_path, driver, environment, ids):
    machine(driver, True, **environment)
    assert find_gpus() == Gpus(usable=bool(ids), ids=ids)
    assert (tmp_path / "asked").exists() == bool(ids)


@pytest.mark.parametrize("jax_has_gpu", [False, True])
def test_where_one_is_expected_jax_has_the_last_word(machine, jax_has_gpu):
    machine(BROKEN, jax_has_gpu)
    assert find_gpus(expected=True) == Gpus(usable=jax_has_gpu)


def test_a_run_on_the_cpu_points_to_a_gpu_that_jax_cannot_use(machine, capsys):
    machine(TWO, False)
    assert not find_gpus().usable
    train("", "--dry_run", config="cartpole.gin")
    output = capsys.readouterr().out
    assert ("pip install 'jax[cuda12]'" in output) == ("Device: cpu" in output)


MIXED = """case "$1" in
--query-gpu=uuid) echo GPU-a; echo GPU-b;;
-L) echo 'GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-a)'
    echo '  MIG 3g.20gb     Device  0: (UUID: MIG-x)'
    echo '  MIG 1g.5gb      Device  1: (UUID: MIG-y)'
    echo 'GPU 1: Tesla T4 (UUID: GPU-b)';;
*) echo '0, GPU-a, [Insufficient Permissions]'; echo '1, GPU-b, 15109';;
esac"""


@pytest.mark.parametrize(
    ("environment", "room"),
    [
        ({}, {"MIG-x": 10, "MIG-y": 2, "GPU-b": 7}),
        ({"CUDA_VISIBLE_DEVICES": "1"}, {"1": 7}),
        ({"CUDA_VISIBLE_DEVICES": "MIG-y"}, {"MIG-y": 2}),
    ],
)
def test_each_gpu_or_slice_has_room_by_its_memory(machine, environment, room):
    machine(MIXED, True, **environment)
    gpus = find_gpus()
    assert dict(zip(gpus.ids, gpus.room, strict=True)) == room


def test_a_tpu_has_room_for_one_job(machine, tmp_path, monkeypatch):
    machine(BROKEN, "echo tpu")
    (tmp_path / "libtpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert find_gpus() == Gpus(usable=True, room=(1,))


def test_jaxs_own_reason_is_shown_when_cuda_fails(machine):
    machine(
        TWO, "echo 'Traceback:' >&2; echo 'RuntimeError: Unable to load cuDNN. Is it installed?' >&2; exit 1"
    )
    assert find_gpus().note.endswith("JAX says: RuntimeError: Unable to load cuDNN. Is it installed?")


FAILS = "echo 'RuntimeError: No cuDNN.' >&2; exit 1"


@pytest.fixture
def fallen_back(monkeypatch):
    """JAX is on the CPU, and nobody asked for that."""
    before = jax.config.jax_platforms
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", before)


@pytest.mark.usefixtures("fallen_back")
@pytest.mark.parametrize(
    ("driver", "answer", "environment", "reason"),
    [
        (TWO, FAILS, {}, "JAX says: RuntimeError: No cuDNN"),
        (BROKEN, FAILS, {"CUDA_VISIBLE_DEVICES": "0"}, "JAX says: RuntimeError: No cuDNN"),
        (BROKEN, FAILS, {"SLURM_JOB_GPUS": "0"}, "JAX says: RuntimeError: No cuDNN"),
        (BROKEN, False, {"SLURM_STEP_GPUS": "0"}, "pip install"),
        (TWO, False, {"CUDA_VISIBLE_DEVICES": "0"}, "pip install"),
        (TWO, True, {RUNS_PER_DEVICE: "5"}, "failed in this process"),
    ],
)
def test_a_run_that_was_given_a_gpu_never_takes_the_cpu(machine, driver, answer, environment, reason):
    machine(driver, answer, **environment)
    with pytest.raises(UserError, match=f"{reason}.*set JAX_PLATFORMS=cpu"):
        choose_compute("auto")
    jax.config.update("jax_platforms", "cpu")
    assert choose_compute("xla").path == "xla"


@pytest.mark.usefixtures("fallen_back")
@pytest.mark.parametrize(
    ("driver", "answer", "environment"),
    [
        (TWO, False, {}),
        (BROKEN, FAILS, {}),
        (BROKEN, False, {"CUDA_VISIBLE_DEVICES": "0"}),
        (TWO, FAILS, {"CUDA_VISIBLE_DEVICES": "", "SLURM_JOB_GPUS": "0"}),
        (TWO, FAILS, {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}),
    ],
)
def test_a_run_that_was_given_none_takes_the_cpu(machine, driver, answer, environment):
    machine(driver, answer, **environment)
    assert choose_compute("xla").path == "xla"


def test_a_launch_where_cuda_fails_starts_no_job(machine, tmp_path):
    machine(TWO, FAILS)
    with pytest.raises(UserError, match="JAX says: RuntimeError: No cuDNN"):
        cli("launch", f"--root={tmp_path}/runs", "--gin_files=configs/cartpole.gin")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_the_real_jax_with_a_plugin_that_fails(tmp_path, monkeypatch):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/cuda.py").write_text("def initialize(): raise RuntimeError('No cuDNN.')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    result = run(train_command(tmp_path / "run", *TINY, config="cartpole.gin"))
    assert result.returncode == 1 and "JAX says: RuntimeError: No cuDNN" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_jaxs_environment_adds_to_the_users_and_is_put_back(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    before = dict(os.environ)
    with jax_environment():
        assert os.environ["XLA_FLAGS"] == "--mine --xla_gpu_deterministic_ops=true"
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert dict(os.environ) == before
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setenv("PJRT_NPROC", "3")
    before = dict(os.environ)
    with jax_environment():
        assert dict(os.environ) == before
