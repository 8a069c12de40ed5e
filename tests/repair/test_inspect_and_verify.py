import json
import shutil

from helpers import cli, flip_byte, metrics

from batch_rl import open_dataset


def test_inspect(atari_run, capsys):
    data = open_dataset(atari_run)
    capsys.readouterr()
    cli("inspect", atari_run.parent, "--json")
    record = json.loads(capsys.readouterr().out)
    assert (record["steps"], record["episodes"]) == (data.num_steps, data.num_episodes)
    assert [shard["mean_return"] for shard in record["runs"][0]["shards"]] == [
        m["train_return"] for m in metrics(atari_run)
    ]
    cli("inspect", atari_run)
    assert "Breakout, sticky actions on" in capsys.readouterr().out


def test_verify_looks_at_the_checkpoint_that_a_resume_needs(cartpole_run, tmp_path, capsys):
    run = shutil.copytree(cartpole_run, tmp_path / "run")
    needed = run / "checkpoints/checkpoint.5.npz"
    shutil.copy(needed, needed.with_name("checkpoint.6.npz"))  # As after a kill during a commit.
    flip_byte(needed)
    assert cli("verify", run) == 1 and f"{needed} is damaged" in capsys.readouterr().out
    needed.unlink()
    assert cli("verify", run) == 1 and f"{needed} is missing" in capsys.readouterr().out
    for folder in ("checkpoints", "policies"):
        shutil.rmtree(run / folder)
    assert cli("verify", run) == 0 and "as data alone, and cannot resume" in capsys.readouterr().out
    assert cli("verify", cartpole_run) == 0 and "cannot resume" not in capsys.readouterr().out
