"""A launch's jobs run the config and the code as they were at the launch."""

import os
import subprocess
import sys

import pytest
from helpers import TINY, manifest, metrics, wait_for

LOSS = """
import gin, jax.numpy as jnp
from batch_rl.agents import dqn_loss

@gin.configurable
def marked_loss(inputs):
    return dqn_loss(inputs), {{"mark": jnp.array({mark})}}
"""


def write_files(folder, gamma, mark):
    lines = [
        "import marked",
        "include 'cartpole.gin'",
        *TINY[1:],
        "Agent.loss=@marked_loss",
        "include 'more.gin'",
    ]
    (folder / "mine.gin").write_text("\n".join(lines))
    (folder / "more.gin").write_text(f"Agent.gamma = {gamma}")
    (folder / "marked.py").write_text(LOSS.format(mark=mark))


@pytest.mark.slow
def test_files_that_are_edited_while_jobs_wait(tmp_path):
    executor = "slurm" if os.environ.get("BATCH_RL_TEST_SLURM") else "local"
    write_files(tmp_path, 0.5, 1.0)
    flags = [
        "--root=data",
        "--seeds=1-2",
        "--gin_files=mine.gin",
        "--max_parallel=1",
        f"--executor={executor}",
    ]
    runs = [tmp_path / f"data/CartPole-v1/{seed}" for seed in (1, 2)]
    with subprocess.Popen([sys.executable, "-m", "batch_rl", "launch", *flags], cwd=tmp_path) as launcher:
        wait_for((runs[1] / ".job.json").exists)
        write_files(tmp_path, 0.75, 22.0)
        assert not (runs[1] / "manifest.json").exists()
        assert launcher.wait(240) == 0
    for folder in runs:
        wait_for(lambda folder=folder: (folder / "metrics.jsonl").exists() and len(metrics(folder)) == 5)
        assert (manifest(folder)["settings"]["Agent.gamma"], metrics(folder)[-1]["mark"]) == ("0.5", 1.0)
    assert len({manifest(folder)["platforms"][0]["platform"]["code"]["marked"] for folder in runs}) == 1
