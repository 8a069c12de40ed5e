"""The offline entry point, as a user meets it."""

import pytest
from helpers import (
    BRIEF,
    manifest,
    toy_episode,
    train_offline,
    write_toy,
)

from batch_rl import UserError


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
            "whose network differs",
        ),
        (tmp_path / "nowhere", [], "nowhere does not exist"),
        (toy, [], "set Runner.evaluation_steps=0"),
    ]:
        with pytest.raises(UserError, match=message):
            train_offline(tmp_path / "run", data, *options)
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="another kind of run"):
        train_offline(atari_run, atari_run, *BRIEF)
    assert manifest(train_offline(tmp_path / "run", toy, *BRIEF))["fixed_data"]["steps"] == 9
