"""The online program as a user meets it."""

import os
import sys

import numpy as np
import pytest
from helpers import (
    SMALL_ATARI,
    cli,
    digests,
    manifest,
    metrics,
    run,
    toy_episode,
    train,
    train_command,
    write_toy,
)

from batch_rl import UserError, open_dataset
from batch_rl.experiment import _machine


def test_cartpole_is_learned(cartpole_run):
    returns = [line["train_return"] for line in metrics(cartpole_run)]
    assert returns[0] < 40 and max(returns) > 120


def test_metrics_and_tensorboard(atari_run):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    lines, data = metrics(atari_run), open_dataset(atari_run)
    assert lines[-1]["steps"] == data.num_steps
    assert sum(line["updates"] for line in lines) == (data.num_steps - 60) // 4
    for line in lines:
        assert line["train_return"] == data.subset(f"shards:{line['iteration']}").returns.mean()
        parts = ("emulating", "acting", "sampling", "learning", "logging", "evaluating")
        assert sum(line[f"share_{part}"] for part in parts) == pytest.approx(1)
    (path,) = atari_run.glob("events.out.tfevents.*")
    events = LegacyEventFileLoader(str(path)).Load()
    losses = [
        (event.step, v.simple_value) for event in events for v in event.summary.value if v.tag == "loss"
    ]
    assert losses == [(line["iteration"], pytest.approx(line["loss"])) for line in lines]


def test_logged_probabilities_follow_epsilon(atari_run):
    episodes = open_dataset(atari_run).episodes
    assert set(episodes[0].action_probabilities[:60]) == {0.25}
    assert sorted(set(episodes[-1].action_probabilities)) == pytest.approx([0.05, 0.85])


@pytest.mark.parametrize("limit", [1, 2, 3, 10, 13, 16])
def test_short_episodes_that_end_on_block_and_iteration_boundaries(tmp_path, limit):
    options = (
        f"Runner.max_steps_per_episode={limit}",
        f"Runner.training_steps={2 * limit}",
        "Runner.num_iterations=2",
    )
    data = open_dataset(train(tmp_path, *SMALL_ATARI, *options, "Agent.min_replay_history=0"))
    assert [(len(episode), episode.truncated) for episode in data.episodes] == [(limit, True)] * 4
    assert not next(data.batches(seed=0)).terminal.any()
    assert cli("verify", tmp_path) == 0


def test_the_saved_config_reproduces_the_run(atari_run, tmp_path):
    from batch_rl.baselines.train import _main

    _main([f"--base_dir={tmp_path}", f"--gin_files={atari_run}/config.gin"])
    assert digests(tmp_path, "replay_logs/*", "config.gin") == digests(
        atari_run, "replay_logs/*", "config.gin"
    )


def test_policies_are_saved_every_tenth_iteration_and_last(tmp_path):
    train(
        tmp_path,
        "Runner.num_iterations=13",
        "Runner.training_steps=1",
        "Runner.evaluation_steps=0",
        config="cartpole.gin",
    )
    assert sorted(int(path.name.split(".")[1]) for path in (tmp_path / "policies").iterdir()) == [0, 10, 12]


def test_a_dry_run_prints_the_config_and_writes_nothing(tmp_path, capsys, monkeypatch):
    real = _machine.Path.exists
    monkeypatch.setattr(_machine.Path, "exists", lambda path: str(path) == "/dev/nvidia0" or real(path))
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    train(
        tmp_path / "new", "--game=ms_pacman", "--nosticky_actions", "--seed=0", "--dry_run", "Runner.seed=5"
    )
    output = capsys.readouterr().out
    for expected in (
        "Game: MsPacman",
        "Sticky actions: off",
        "Compute path:",
        str(tmp_path / "new"),
        "Runner.seed = 0",
    ):
        assert expected in output
    assert ("pip install 'jax[cuda12]'" in output) == ("Device: cpu" in output)
    assert not list(tmp_path.iterdir())


def test_bad_base_dirs(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="--base_dir is missing"):
        train("")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file is not a folder"):
        train(tmp_path / "file/run")
    write_toy(tmp_path / "game/1", [toy_episode(0, 3)])
    with pytest.raises(UserError, match="holds other runs"):
        train(tmp_path / "game")
    (tmp_path / "config.gin").write_text("# Mine")
    with pytest.raises(UserError, match="would overwrite"):
        train(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root can write anywhere.
    with pytest.raises(UserError, match="read-only"):
        train(tmp_path / "run")


def test_a_mistake_is_one_line_and_a_failing_exit(tmp_path):
    result = run(train_command(tmp_path / "run", "--game=Brekout"))
    assert (result.returncode, result.stderr) == (
        1,
        "Error: Unknown game 'Brekout'. Did you mean Breakout?\n",
    )
    assert not list(tmp_path.iterdir())


def test_an_environment_that_cannot_be_played_is_refused(tmp_path):
    with pytest.raises(UserError, match="Discrete actions"):
        train(tmp_path, "Environment.gym_id='Pendulum-v1'", config="cartpole.gin")
    with pytest.raises(UserError, match="only to Atari"):
        train(tmp_path, "--sticky_actions", config="cartpole.gin")


def test_the_old_command_runs_from_anywhere_without_tensorflow(tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(tensorflow=None, dopamine=None, torch=None, gymnasium=None);"
        "runpy.run_module('batch_rl.baselines.train', run_name='__main__')"
    )
    flags = [
        "--base_dir=my run",
        "--agent_name=dqn",
        "--gin_files=batch_rl/baselines/configs/dqn.gin",
        '--gin_bindings=atari_lib.create_atari_environment.game_name = "Qbert"',
        *(
            f"--gin_bindings=LoggedRunner.{b}"
            for b in ("num_iterations=1", "training_steps=5", "evaluation_steps=0", "max_steps_per_episode=9")
        ),
        "--alsologtostderr",
    ]
    result = run([sys.executable, "-c", script, *flags], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert manifest(tmp_path / "my run")["environment"]["game"] == "Qbert"
    assert np.ptp(open_dataset(tmp_path / "my run").episodes[0].observations) > 0
