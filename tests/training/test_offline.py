import csv
import shutil

import numpy as np
import pytest
from helpers import (
    BRIEF,
    SMALL_ATARI,
    assert_same_weights,
    cli,
    metrics,
    toy_episode,
    train,
    train_offline,
    write_toy,
)
from torsos import STRIDED

import batch_rl
from batch_rl import UserError

SMALL_HEADS = {
    "quantile": "QuantileNetwork.num_atoms=11",
    "cql": "QuantileNetwork.num_atoms=11",
    "rem": "MultiHeadNetwork.num_heads=5",
    "multi_head_dqn": "MultiHeadNetwork.num_heads=5",
    "c51": "CategoricalNetwork.vmax=100",
}


@pytest.mark.parametrize("agent", ["dqn", "c51", "quantile", "multi_head_dqn", "rem", "cql", "bcq", "bc"])
@pytest.mark.slow
def test_offline_agents_clearly_beat_random_play_on_cartpole(skilled_run, tmp_path, agent):
    options = (
        "Runner.num_iterations=1",
        "Runner.training_steps=20_000",
        "Agent.update_horizon=5",
        "Runner.evaluation_steps=1000",
        "Agent.target_update_period=200",
        "Optimizer.name='adam'",
        "Optimizer.learning_rate=1e-3",
        "Agent.bootstrap_on_timeout=True",
        # The accelerator path makes many updates in one call, and so takes a fraction of the time.
        f"Runner.compute_path={'auto' if agent == 'dqn' else 'accelerator'}",
    )
    train_offline(
        tmp_path, skilled_run, *options, SMALL_HEADS.get(agent, "Runner.seed=0"), config=f"{agent}.gin"
    )
    (line,) = metrics(tmp_path)
    assert line["eval_return"] > 70  # Random play lasts about 22 steps.
    assert line["updates"] == 5000
    logged = {"accuracy"} if agent == "bc" else {"td_error", "mean_value", "advantage"}
    assert {"loss", "updates_per_second", "share_waiting_for_data", *logged} <= set(line)


@pytest.mark.slow
def test_resume_is_exact_even_if_the_data_has_moved_and_grown(atari_run, tmp_path, capsys):
    options = (*BRIEF, *STRIDED, "MultiHeadNetwork.num_heads=3", "--subset=50%")
    whole = train_offline(tmp_path / "whole", atari_run, *options, config="rem.gin")
    assert "(subset 50%), 5 episodes" in capsys.readouterr().out
    train_offline(tmp_path / "parts", atari_run, *options, "Runner.num_iterations=1", config="rem.gin")
    grown = train(shutil.copytree(atari_run, tmp_path / "moved"), *SMALL_ATARI, "Runner.num_iterations=4")
    assert_same_weights(train_offline(tmp_path / "parts", grown, *options, config="rem.gin"), whole)
    assert "The data has grown" in capsys.readouterr().out
    with pytest.raises(UserError, match="began from fresh weights"):
        train_offline(whole, atari_run, *options, f"--init_checkpoint_dir={tmp_path}/parts", config="rem.gin")
    other = train(
        tmp_path / "another", *SMALL_ATARI, "--seed=2", "Runner.num_iterations=1", config="random.gin"
    )
    with pytest.raises(UserError, match="was begun without"):
        train_offline(whole, atari_run, *options, f"--replay_dir={other}", config="rem.gin")
    with pytest.raises(UserError, match="--replay_dir does not hold"):
        train_offline(whole, write_toy(tmp_path / "other", [toy_episode(0, 9)]), *options, config="rem.gin")


@pytest.mark.slow
def test_evaluation_takes_its_settings_from_the_data(tmp_path, capsys):
    data = train(
        tmp_path / "data",
        *SMALL_ATARI,
        *STRIDED,
        "--game=Pong",
        "--nosticky_actions",
        "Runner.num_iterations=1",
    )
    options = (
        *STRIDED,
        "Runner.num_iterations=1",
        "Runner.training_steps=0",
        "Runner.evaluation_steps=100",
        "Runner.num_eval_envs=2",
        "Agent.epsilon_eval=0",
        "Runner.num_workers=0",
    )
    capsys.readouterr()
    plain = train_offline(
        tmp_path / "plain", data, *options, f"--init_checkpoint_dir={data}", "Runner.eval_noop_max=0"
    )
    output = capsys.readouterr().out
    assert "Sticky actions: off" in output and str(data) in output and "the same trajectory" in output
    assert metrics(plain)[0]["eval_steps"] == 140  # Two episodes, at the data's time limit.
    assert_same_weights(plain, data)
    train_offline(tmp_path / "noops", data, *options)
    assert "the same trajectory" not in capsys.readouterr().out
    train_offline(tmp_path / "sticky", data, *options, "--sticky_actions", "Agent.epsilon_eval=0.5")
    output = capsys.readouterr().out
    assert "Evaluating with sticky actions on, as bound" in output and "the same trajectory" not in output


def test_the_target_period_runs_on_across_iterations(cartpole_run, tmp_path):
    def synced(iteration):
        with np.load(tmp_path / f"checkpoints/checkpoint.{iteration}.npz") as saved:
            return np.array_equal(
                *(saved[f"learner/{w}/params/Dense_0/kernel"] for w in ("online", "target"))
            )

    train_offline(tmp_path, cartpole_run, *BRIEF, "Agent.target_update_period=48")  # Two iterations.
    assert (synced(0), synced(1)) == (False, True)


def test_preloaded_data_is_never_read_again(cartpole_run, tmp_path):
    data = shutil.copytree(cartpole_run, tmp_path / "data")
    lines = batch_rl.train_offline(
        tmp_path / "run",
        replay_dir=data,
        gin_bindings=[*BRIEF, "OfflineData.preload=True"],
        on_iteration=lambda _: shutil.rmtree(data, ignore_errors=True),
    )
    assert len(lines) == 2


@pytest.mark.slow
def test_mixed_games_say_which_is_played_and_scale_by_it_alone(tmp_path, capsys):
    for game, reward in (("Boxing", 1), ("Seaquest", 100)):
        with batch_rl.DatasetWriter(
            tmp_path / game, batch_rl.atari_environment(game, screen_size=24)
        ) as writer:
            writer.add_episode(
                observations=np.ones((6, 24, 24), np.uint8), actions=[0] * 5, rewards=[reward] * 5
            )
    options = (f"--replay_dir={tmp_path}/Seaquest", "OfflineData.allow_mixed=True", "Runner.num_iterations=1")
    train_offline(tmp_path / "run", tmp_path / "Boxing", *BRIEF, *STRIDED, *options)
    assert "The agent is evaluated in Boxing" in capsys.readouterr().out
    cli("report", tmp_path / "run", f"--output={tmp_path}/page.html", f"--csv={tmp_path}/table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        assert float(next(csv.DictReader(file))["data_return"]) == 5
