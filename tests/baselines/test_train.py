"""The online entry point, as a user meets it."""

import os
import sys

import numpy as np
import pytest
from helpers import (
    digests,
    manifest,
    run,
    toy_episode,
    train,
    train_command,
    write_toy,
)

from batch_rl import UserError, open_dataset


@pytest.mark.slow
def test_the_saved_config_reproduces_the_run(atari_run, tmp_path):
    from batch_rl.baselines.train import _main

    _main([f"--base_dir={tmp_path}", f"--gin_files={atari_run}/config.gin"])
    assert digests(tmp_path, "replay_logs/*", "config.gin") == digests(
        atari_run, "replay_logs/*", "config.gin"
    )


def test_a_dry_run_prints_the_config_and_writes_nothing(tmp_path, capsys):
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


@pytest.mark.slow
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
