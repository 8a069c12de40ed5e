"""A resume makes good a small loss by itself, and otherwise refuses and changes nothing."""

import shutil

import numpy as np
import pytest
from helpers import (
    BRIEF,
    assert_same_weights,
    cli,
    digests,
    flip_byte,
    manifest,
    metrics,
    train_offline,
    train_tiny,
)

from batch_rl import UserError

LONGER = "Runner.num_iterations=6"


@pytest.fixture
def folder(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.fixture(scope="module")
def longer_run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("longer"), LONGER)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (flip_byte, "is damaged"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "is damaged"),
        (lambda path: shutil.copy(path.with_name("checkpoint.3.npz"), path), "another run or iteration"),
    ],
)
def test_a_lost_checkpoint_costs_one_iteration(folder, longer_run, harm, cause, capsys):
    harm(folder / "checkpoints/checkpoint.4.npz")
    inodes = {path: path.stat().st_ino for path in folder.glob("replay_logs/*")}
    assert cli("verify", folder) == 1 and cause in capsys.readouterr().out
    train_tiny(folder, LONGER)
    output = capsys.readouterr().out
    assert cause in output and "Playing iteration 4 again" in output
    assert digests(folder) == digests(longer_run)
    assert inodes == {path: path.stat().st_ino for path in inodes}  # None was even written again.
    assert_same_weights(folder, longer_run)
    assert [line["loss"] for line in metrics(folder)] == [line["loss"] for line in metrics(longer_run)]
    assert cli("verify", folder) == 0


def test_an_iteration_that_comes_out_differently_leaves_its_shard_alone(folder, tiny_run, monkeypatch):
    (folder / "checkpoints/checkpoint.4.npz").unlink()
    with monkeypatch.context() as patch:  # As another CPU might.
        patch.setattr("batch_rl.training.online.linear_epsilon", lambda *_: 1.0)
        with pytest.raises(UserError, match=r"Iteration 4 .* came out differently.*--drop_lost"):
            train_tiny(folder, LONGER)
    assert digests(folder) == digests(tiny_run)
    assert cli("repair", folder, "--drop_lost") == 0 and manifest(folder)["iterations"] == 4
    assert digests(folder / "set_aside/1").items() | digests(folder).items() == digests(tiny_run).items()
    assert digests(train_tiny(folder)) == digests(tiny_run)


@pytest.mark.parametrize("backed_up", [0, 2])
def test_a_manifest_from_a_backup_deletes_nothing(folder, tiny_run, tmp_path, backed_up, capsys, monkeypatch):
    if backed_up:
        backup = train_tiny(tmp_path / "backup", f"Runner.num_iterations={backed_up}")
        shutil.copytree(backup / "checkpoints", folder / "checkpoints", dirs_exist_ok=True)
    else:
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr("batch_rl.training.online.OnlineTrainer.train", None)
            train_tiny(backup := tmp_path / "backup")
    shutil.copy(backup / "manifest.json", folder)
    before, named = digests(folder, "**/*"), f"iterations {backed_up}-4, which its manifest does not list"
    for flags in ([], ["--dry_run"]):
        with pytest.raises(UserError, match=named):
            train_tiny(folder, LONGER, *flags)
    assert cli("verify", folder) == 1 and named in capsys.readouterr().out
    assert cli("status", folder) == 0 and named in capsys.readouterr().out
    assert digests(folder, "**/*") == before
    assert cli("repair", folder) == 0
    assert manifest(folder) == manifest(tiny_run)


def test_a_manifest_that_is_one_commit_behind_is_brought_up_to_date(folder, tiny_run, tmp_path, capsys):
    shutil.copy(train_tiny(tmp_path / "backup", "Runner.num_iterations=4") / "manifest.json", folder)
    capsys.readouterr()
    assert manifest(train_tiny(folder)) == manifest(tiny_run)
    assert "The run is complete" in capsys.readouterr().out


def test_missing_shards_get_one_line_and_are_made_again_only_after_repair(folder, tiny_run, capsys):
    for path in [*folder.glob("replay_logs/*.[01].gz"), *folder.glob("meta/*.[01].npz")]:
        path.unlink()
    cause = "14 missing shard files, in iterations 0-1"
    with pytest.raises(UserError, match=f"{cause}.*batch-rl repair"):
        train_tiny(folder)
    capsys.readouterr()
    assert cli("verify", folder) == 1
    (line,) = capsys.readouterr().out.splitlines()
    assert cause in line
    cli("status", folder)
    assert cause in (table := capsys.readouterr().out) and "1 failed" in table
    assert cli("repair", folder) == 0
    assert digests(train_tiny(folder)) == digests(tiny_run)
    assert "Playing iterations 0-1 again" in capsys.readouterr().out
    assert cli("verify", folder) == 0 and not (folder / "redo.txt").exists()


def test_verify_names_a_missing_policy(folder, capsys):
    (folder / "policies/policy.2.npz").unlink()
    assert cli("verify", folder) == 1 and "policy.2.npz is missing" in capsys.readouterr().out


def test_lost_metrics_come_back_from_the_checkpoint(folder, tiny_run):
    (folder / "metrics.jsonl").unlink()
    train_tiny(folder)
    assert metrics(folder)[:4] == metrics(tiny_run)[:4] and len(metrics(folder)) == 5


def test_status_verify_and_repair_find_a_nested_run(tiny_run, folder, capsys):
    inner = shutil.copytree(tiny_run, folder / "collected/a/b")
    (inner / "manifest.json").unlink()
    capsys.readouterr()
    cli("status", folder.parent)
    assert "run/collected/a/b  failed" in capsys.readouterr().out
    assert [cli(command, folder) for command in ("verify", "repair", "verify")] == [1, 0, 0]


@pytest.mark.slow
def test_an_offline_iteration_that_learns_something_else_is_refused(tiny_run, tmp_path, monkeypatch):
    train_offline(tmp_path, tiny_run, *BRIEF)
    (tmp_path / "checkpoints/checkpoint.1.npz").unlink()
    before = digests(tmp_path, "*/*.npz")
    monkeypatch.setattr("batch_rl.training.offline.random_stream", lambda *_: np.random.default_rng(5))
    with pytest.raises(UserError, match=r"Iteration 1 .* came out differently"):
        train_offline(tmp_path, tiny_run, *BRIEF)
    assert digests(tmp_path, "*/*.npz") == before


@pytest.mark.parametrize("name", ["checkpoints/checkpoint.1.npz", "policies/policy.1.npz"])
def test_a_file_of_a_sibling_in_a_sweep_is_not_taken_for_the_runs_own(tiny_run, tmp_path, name, capsys):
    ours = train_offline(tmp_path / "ours", tiny_run, *BRIEF)
    shutil.copy(train_offline(tmp_path / "sibling", tiny_run, *BRIEF, "--subset=50%") / name, ours / name)
    assert cli("verify", ours) == 1 and "belongs to another run" in capsys.readouterr().out


def test_an_offline_run_starts_over_from_its_first_weights(tiny_run, tmp_path):
    options = (*BRIEF, "DQNNetwork.hidden_sizes=(4,)")
    whole = train_offline(tmp_path / "whole", tiny_run, *options, f"--init_checkpoint_dir={tiny_run}")
    lost = shutil.copytree(whole, tmp_path / "lost")
    for path in (*lost.glob("checkpoints/*"), lost / "policies/policy.1.npz"):
        path.unlink()
    cli("repair", lost)
    assert_same_weights(train_offline(lost, tiny_run, *options), whole)
