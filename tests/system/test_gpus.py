"""The GPU probe, against stand-ins for the driver's tool and for a Python whose JAX has a GPU."""

import os
import sys

import pytest
from helpers import train

from batch_rl.system.gpus import Gpus, find_gpus, jax_environment


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(driver, jax_has_gpu, **environment):
        scripts = {
            "nvidia-smi": driver,
            "python": f"touch {tmp_path}/asked; {'echo gpu' if jax_has_gpu else 'exit 1'}",
        }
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
    before = dict(os.environ)
    with jax_environment():
        assert dict(os.environ) == before
