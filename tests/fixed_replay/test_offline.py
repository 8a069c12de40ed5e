import json
import shutil
import sys
import textwrap

import numpy as np
import pytest
from helpers import (
    SMALL_ATARI,
    as_flags,
    assert_same_weights,
    cli,
    last_weights,
    manifest,
    metrics,
    run,
    toy_episode,
    train,
    train_offline,
    write_toy,
)

from batch_rl import UserError, open_dataset

BRIEF = (
    "Runner.num_iterations=2",
    "Runner.training_steps=24",
    "Runner.evaluation_steps=0",
    "Agent.target_update_period=16",
    "Agent.batch_size=4",
)
SMALL_HEADS = {
    "quantile": "QuantileNetwork.num_atoms=11",
    "cql": "QuantileNetwork.num_atoms=11",
    "rem": "MultiHeadNetwork.num_heads=5",
    "multi_head_dqn": "MultiHeadNetwork.num_heads=5",
    "c51": "CategoricalNetwork.vmax=100",
}


@pytest.mark.parametrize("agent", ["dqn", "c51", "quantile", "multi_head_dqn", "rem", "cql", "bcq", "bc"])
def test_offline_agents_clearly_beat_random_play_on_cartpole(cartpole_run, tmp_path, agent):
    options = (
        "Runner.num_iterations=1",
        "Runner.training_steps=20_000",
        "Agent.update_horizon=5",
        "Runner.evaluation_steps=1000",
        "Agent.target_update_period=200",
        "Optimizer.name='adam'",
        "Optimizer.learning_rate=1e-3",
        "Agent.bootstrap_on_timeout=True",
    )
    train_offline(
        tmp_path, cartpole_run, *options, SMALL_HEADS.get(agent, "Runner.seed=0"), config=f"{agent}.gin"
    )
    (line,) = metrics(tmp_path)
    assert line["eval_return"] > 70  # Random play lasts about 22 steps.
    assert line["updates"] == 5000
    logged = {"accuracy"} if agent == "bc" else {"td_error", "mean_value", "advantage"}
    assert {"loss", "updates_per_second", "share_waiting_for_data", *logged} <= set(line)


def test_resume_is_exact_even_if_the_data_has_moved_and_grown(atari_run, tmp_path, capsys):
    options = (*BRIEF, "MultiHeadNetwork.num_heads=3", "--subset=50%")
    whole = train_offline(tmp_path / "whole", atari_run, *options, config="rem.gin")
    assert "(subset 50%), 5 episodes" in capsys.readouterr().out
    train_offline(tmp_path / "parts", atari_run, *options, "Runner.num_iterations=1", config="rem.gin")
    grown = train(shutil.copytree(atari_run, tmp_path / "moved"), *SMALL_ATARI, "Runner.num_iterations=4")
    assert_same_weights(train_offline(tmp_path / "parts", grown, *options, config="rem.gin"), whole)
    assert "The data has grown" in capsys.readouterr().out
    with pytest.raises(UserError, match="began from fresh weights"):
        train_offline(whole, atari_run, *options, f"--init_checkpoint_dir={tmp_path}/parts", config="rem.gin")
    with pytest.raises(UserError, match="was begun without"):
        train_offline(whole, atari_run, *options, f"--replay_dir={grown}", config="rem.gin")
    with pytest.raises(UserError, match="--replay_dir does not hold"):
        train_offline(whole, write_toy(tmp_path / "other", [toy_episode(0, 9)]), *options, config="rem.gin")


def test_evaluation_takes_its_settings_from_the_data(tmp_path, capsys):
    data = train(tmp_path / "data", *SMALL_ATARI, "--nosticky_actions", "Runner.num_iterations=1")
    options = (
        "Runner.num_iterations=1",
        "Runner.training_steps=0",
        "Runner.evaluation_steps=100",
        "Runner.num_eval_envs=2",
        "Agent.epsilon_eval=0",
        "Runner.num_workers=0",
    )
    capsys.readouterr()
    plain = train_offline(tmp_path / "plain", data, *options, f"--init_checkpoint_dir={data}")
    output = capsys.readouterr().out
    assert "Sticky actions: off" in output and str(data) in output and "the same trajectory" in output
    assert metrics(plain)[0]["eval_steps"] == 140  # Two episodes, at the data's time limit.
    assert_same_weights(plain, data)
    train_offline(
        tmp_path / "sticky",
        data,
        *options,
        "--sticky_actions",
        "Agent.epsilon_eval=0.5",
        "Runner.eval_noop_max=30",
    )
    output = capsys.readouterr().out
    assert "Evaluating with sticky actions on, as bound" in output and "the same trajectory" not in output


def test_refusals_come_before_anything_is_written(atari_run, tmp_path):
    toy = write_toy(tmp_path / "toy", [toy_episode(0, 9)])
    for data, options, message in [
        (
            atari_run,
            ["atari_lib.create_atari_environment.game_name='Pong'"],
            "binds the game Pong, but the dataset's is Breakout",
        ),
        (atari_run, ["Agent.replay_scheme='prioritized'"], "not supported offline"),
        (atari_run, ["--subset=shards:7"], "no shard 7"),
        (
            atari_run,
            [f"--init_checkpoint_dir={atari_run}", "Agent.name='quantile'"],
            "does not fit this agent",
        ),
        (tmp_path / "nowhere", [], "nowhere does not exist"),
        (toy, [], "set Runner.evaluation_steps=0"),
    ]:
        with pytest.raises(UserError, match=message):
            train_offline(tmp_path / "run", data, *options)
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="another kind of run"):
        train_offline(atari_run, atari_run, *BRIEF)
    assert manifest(train_offline(tmp_path / "run", toy, *BRIEF))["source"]["steps"] == 9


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


def test_an_outside_agent_through_train_resume_and_evaluate(atari_run, tmp_path, monkeypatch):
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
    result = run(
        [sys.executable, "-m", "batch_rl", "evaluate", parts, "--episodes=2", "--json"], cwd=tmp_path
    )
    assert json.loads(result.stdout)["lengths"] == [70, 70], result.stderr
    assert cli("collect", parts, tmp_path / "fired", "--steps=10") == 0

    assert np.unique(open_dataset(tmp_path / "fired").episodes[0].actions).tolist() == [1]
