"""An agent in a user's own module goes through every command."""

import json
import sys
import textwrap

import numpy as np
import pytest
from helpers import (
    BRIEF,
    as_flags,
    assert_same_weights,
    cli,
    last_weights,
    metrics,
    run,
    train_offline,
)

from batch_rl import open_dataset

OUTSIDE = """
import flax.linen as nn
import gin
import jax.numpy as jnp
import numpy as np
from batch_rl.agents import NatureTorso, dqn_loss, select

@gin.configurable
class Dueling(nn.Module):
    num_actions: int
    width: int = 1

    @nn.compact
    def __call__(self, states):
        x = nn.relu(nn.Dense(self.width)(NatureTorso()(states)))
        advantages = nn.Dense(self.num_actions)(x)
        return nn.Dense(1)(x) + advantages - advantages.mean(axis=1, keepdims=True)

@gin.configurable
def timid_loss(inputs, weight=0.0):
    penalty = jnp.square(select(inputs.online.q_values, inputs.action))
    return dqn_loss(inputs) + weight * penalty, {"weight": jnp.array(weight)}

@gin.configurable
def always_fire(preferences, epsilon):
    return np.eye(preferences.shape[1])[np.ones(len(preferences), int)]
"""
OUTSIDE_GIN = """
import my_lab.agents
Agent.name = 'timid'
Agent.network = @Dueling
Agent.loss = @timid_loss
Agent.exploration = @always_fire
Dueling.width = 7
timid_loss.weight = 0.25
"""


@pytest.mark.slow
def test_an_outside_agent_through_train_resume_and_evaluate(atari_run, tmp_path, monkeypatch, capsys):
    (tmp_path / "my_lab").mkdir()
    (tmp_path / "my_lab/agents.py").write_text(textwrap.dedent(OUTSIDE))
    (tmp_path / "timid.gin").write_text(OUTSIDE_GIN)
    monkeypatch.syspath_prepend(tmp_path)
    options = (f"--gin_files={tmp_path}/timid.gin", *BRIEF)
    whole = train_offline(tmp_path / "whole", atari_run, *options)
    assert last_weights(whole)["weights/params/Dense_0/kernel"].shape == (512, 7)
    assert metrics(whole)[0]["weight"] == 0.25
    parts = train_offline(tmp_path / "parts", atari_run, *options, "Runner.num_iterations=1")
    command = [
        sys.executable,
        "-m",
        "batch_rl.fixed_replay.train",
        f"--base_dir={parts}",
        f"--replay_dir={atari_run}",
        *as_flags(options),
        "--gin_files=configs/offline/dqn.gin",
        "--gin_bindings=Agent.name='timid'",
    ]
    result = run(command, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert_same_weights(parts, whole)
    capsys.readouterr()
    cli("evaluate", parts, "--episodes=2", "--json")
    assert json.loads(capsys.readouterr().out)["lengths"] == [70, 70]
    assert cli("collect", parts, tmp_path / "fired", "--steps=10") == 0

    assert np.unique(open_dataset(tmp_path / "fired").episodes[0].actions).tolist() == [1]
