import importlib.metadata
import json
import shutil

import numpy as np
import pytest
from helpers import cli, digests, flip_byte, manifest, metrics, train, train_offline

from batch_rl import UserError, open_dataset
from batch_rl.cli import _COMMANDS


@pytest.mark.parametrize("name", _COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as stop:
        cli(name, "--help")
    assert stop.value.code == 0 and f"batch-rl {name}" in capsys.readouterr().out


def test_version_names_the_libraries_that_the_bytes_depend_on(capsys):
    cli("--version")
    assert f"ale-py {importlib.metadata.version('ale-py')}" in capsys.readouterr().out


def test_typing_slips():
    with pytest.raises(UserError, match="Did you mean inspect"):
        cli("inpsect")
    with pytest.raises(UserError, match="unrecognized arguments: --jsn"):
        cli("inspect", ".", "--jsn")
    with pytest.raises(UserError, match="~no_such_user/data does not exist"):
        cli("inspect", "~no_such_user/data")


@pytest.mark.parametrize(
    "words", ["verify --resimulate .", "evaluate --sticky_actions .", "report --csv . ."]
)
def test_a_path_that_a_flag_swallowed(words):
    with pytest.raises(UserError, match=r"Put the paths? before"):
        cli(*words.split())


def test_verify_looks_at_the_checkpoint_that_a_resume_needs(cartpole_run, tmp_path, capsys):
    run = shutil.copytree(cartpole_run, tmp_path / "run")
    needed = run / "checkpoints/checkpoint.5.npz"
    shutil.copy(needed, needed.with_name("checkpoint.6.npz"))  # As after a kill during a commit.
    flip_byte(needed)
    assert cli("verify", run) == 1 and f"{needed} is damaged" in capsys.readouterr().out
    needed.unlink()
    assert cli("verify", run) == 0 and "cannot resume" in capsys.readouterr().out
    assert cli("verify", cartpole_run) == 0 and "cannot resume" not in capsys.readouterr().out


def test_status_reads_a_reformatted_manifest(cartpole_run, tmp_path, capsys):
    run = shutil.copytree(cartpole_run, tmp_path / "run")
    for text, state in ((json.dumps(manifest(run), indent=4), "finished"), ("{", "damaged")):
        (run / "manifest.json").write_text(text)
        capsys.readouterr()
        cli("status", run)
        assert state in capsys.readouterr().out


def test_a_behaviour_policy_needs_a_network(cartpole_run, tmp_path):
    with pytest.raises(UserError, match="random agent cannot play"):
        train(tmp_path, f"Runner.behaviour_policy='{cartpole_run}'", config="random.gin")
    with pytest.raises(UserError, match="must be a Flax module"):
        train(tmp_path, "Agent.network=@dqn_loss", config="cartpole.gin")
    assert not list(tmp_path.iterdir())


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


def test_evaluate_needs_only_the_policy_file(cartpole_run, tmp_path, capsys):
    def evaluate(*arguments):
        capsys.readouterr()
        cli("evaluate", *arguments, "--episodes=11", "--json")
        return json.loads(capsys.readouterr().out)

    alone = evaluate(shutil.copy(cartpole_run / "policies/policy.5.npz", tmp_path))
    assert alone["returns"] == evaluate(cartpole_run)["returns"] == alone["lengths"]
    assert (
        len(alone["returns"]) == 11
        and alone["mean_return"] > 80 > evaluate(cartpole_run, "--epsilon=1")["mean_return"]
    )
    with pytest.raises(UserError, match="policies of iterations 0, 5, not 3"):
        cli("evaluate", cartpole_run, "--iteration=3")


def test_collect_is_an_ordinary_resumable_run(atari_run, tmp_path):
    options = ("--iteration=1", "--epsilon=0.4", "--seed=7", "--shard_steps=100")
    cli("collect", atari_run, tmp_path / "whole", *options, "--steps=200")
    cli("collect", atari_run, tmp_path / "parts", *options, "--steps=100")
    cli("collect", atari_run, tmp_path / "parts", *options, "--steps=200")
    assert digests(tmp_path / "parts") == digests(tmp_path / "whole")
    data = open_dataset(tmp_path / "whole")
    assert data.num_steps >= 200 and data.environment == open_dataset(atari_run).environment
    assert np.unique(data.episodes[0].action_probabilities) == pytest.approx([0.1, 0.7])
    with (
        np.load(atari_run / "policies/policy.1.npz") as source,
        np.load(tmp_path / "whole/policies/policy.1.npz") as copy,
    ):
        np.testing.assert_array_equal(
            source["weights/params/Dense_0/kernel"], copy["weights/params/Dense_0/kernel"]
        )


def test_collect_from_an_offline_policy(cartpole_run, tmp_path):
    options = ("Runner.num_iterations=1", "Runner.training_steps=4", "Runner.evaluation_steps=0")
    cli(
        "collect",
        train_offline(tmp_path / "bc", cartpole_run, *options, config="bc.gin"),
        tmp_path / "data",
        "--steps=30",
    )
    assert manifest(tmp_path / "data")["agent"] == "bc"
    assert cli("verify", tmp_path / "data") == 0


@pytest.mark.parametrize("offline", [False, True])
def test_bench_saves_and_compares(cartpole_run, tmp_path, capsys, offline):
    flags = (
        ["--gin_files=configs/offline/dqn.gin", f"--replay_dir={cartpole_run}"]
        if offline
        else ["--gin_files=configs/cartpole.gin"]
    )
    earlier = {
        "game": "Pong",
        "agent": "dqn",
        "mode": "online",
        "platform": {"jax": "0.1"},
        "rates": {"update": 1e12},
    }
    (tmp_path / "old.json").write_text(json.dumps(earlier))
    cli("bench", *flags, "--seconds=1", f"--json={tmp_path}/new.json", f"--compare={tmp_path}/old.json")
    output, figures = capsys.readouterr().out, json.loads((tmp_path / "new.json").read_text())
    assert set(figures["rates"]) == {"emulator", "acting", "sampling", "update", "end_to_end", "evaluation"}
    assert figures["projection"]["steps"] == (50_000_000 if offline else 20_000)
    assert all(
        text in output for text in ("SLOWER", "jax was 0.1", "The limit is", "Five seeds", "updates/s")
    )
