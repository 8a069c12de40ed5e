"""A run beside its copy or backup counts once."""

import dataclasses
import json
import shutil

import pytest
from helpers import cli, toy_episode, write_games, write_scored, write_toy

from batch_rl import open_dataset, open_games
from batch_rl.storage.copies import split_copies
from batch_rl.storage.discovery import find_runs
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest
from batch_rl.storage.metrics_file import write_metrics

SETTINGS = {"Agent.gamma": "0.99", "Agent.epsilon_eval": "0.001", "Runner.num_iterations": "3"}


def write_run(folder, episodes=(0, 1, 2), settings=(), **fields):
    """A run with a shard of five steps for each episode."""
    run = RunFolder(write_toy(folder, [toy_episode(number, 5) for number in episodes], shard_steps=1))
    fields = {"seed": 1, "settings": SETTINGS | dict(settings), **fields}
    write_manifest(run, dataclasses.replace(read_manifest(run), **fields))
    return folder


def found(*paths):
    return [run.root.name for run, _ in split_copies(find_runs(paths), same_scores=True)[0]]


def test_a_copy_counts_once_however_it_is_named(tmp_path, capsys):
    run, other = write_run(tmp_path / "data/1"), write_run(tmp_path / "data/2", (3, 4), seed=2)
    beside = shutil.copytree(run, tmp_path / "data/1_copy")
    elsewhere = shutil.copytree(run, tmp_path / "backup/1")
    for paths in (tmp_path / "data", [run, beside, other], [tmp_path / "data", elsewhere]):
        data = open_dataset(paths)
        assert (data.num_steps, data.runs) == (25, [run, other])
    assert open_dataset(beside).num_steps == 15
    cli("inspect", tmp_path / "data", "--json")
    facts = json.loads(capsys.readouterr().out)
    assert (facts["steps"], [run["copies"] for run in facts["runs"]]) == (25, [[str(beside)], []])
    cli("export", tmp_path / "data", tmp_path / "out", "--format=dqn_replay")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["1", "2"]


def test_many_games_count_a_copy_once(tmp_path):
    shutil.copytree(write_games(tmp_path) / "Pong", tmp_path / "Pong_backup")
    shutil.copytree(tmp_path / "Breakout/0", tmp_path / "Breakout/0.bak")
    assert open_games(tmp_path).num_steps == 60 + 60 + 180


def test_the_fullest_of_the_copies_is_read(tmp_path):
    write_run(tmp_path / "a_older", (0, 1), {"Runner.num_iterations": "2"})
    next(write_run(tmp_path / "b_lacks_a_file").glob("replay_logs/*observation*")).unlink()
    whole = write_run(tmp_path / "c_whole")
    for folder in tmp_path.iterdir():
        write_metrics(RunFolder(folder), [{"iteration": 0, "seconds": 1.5}])
    assert (open_dataset(tmp_path).runs, found(tmp_path)) == ([whole], ["c_whole"])


def test_an_export_without_the_paths_in_its_settings_is_still_a_copy(tmp_path):
    write_run(tmp_path / "a", settings={"my_loss.table": "'/home/me/table.npy'"})
    write_run(tmp_path / "b", settings={"my_loss.table": "'a path, left out'"})
    assert open_dataset(tmp_path).runs == [tmp_path / "a"]


@pytest.mark.parametrize(
    "other",
    [
        {"episodes": (0, 7, 8)},
        {"episodes": (0,), "settings": {"Agent.gamma": "0.9"}},
        {"episodes": (0,), "settings": {"Optimizer.max_grad_norm": "10"}},
        {"episodes": (0,), "agent": "c51"},
        {"seed": 2},
    ],
)
def test_other_runs_that_begin_alike_are_no_copies(tmp_path, other):
    runs = [write_run(tmp_path / "a"), write_run(tmp_path / "b", **other)]
    assert (open_dataset(tmp_path).runs, found(tmp_path)) == (runs, ["a", "b"])


def test_the_same_steps_under_another_evaluation_are_one_dataset_but_two_results(tmp_path):
    for name, epsilon, seconds in [("a", "0.001", 1.5), ("b", "0.05", 1.7), ("c_resumed", "0.1", 1.5)]:
        run = RunFolder(write_run(tmp_path / name, settings={"Agent.epsilon_eval": epsilon}))
        write_metrics(run, [{"iteration": 0, "eval_return": -21.0, "seconds": seconds}])
    assert (open_dataset(tmp_path).num_steps, found(tmp_path)) == (15, ["a", "b"])


def test_offline_runs_are_told_apart_by_their_data_and_results(tmp_path):
    write_scored(tmp_path / "one/a_older", [1, 2])
    shutil.copytree(write_scored(tmp_path / "two/run", [1, 2, 3]), tmp_path / "two/run_copy")
    write_scored(tmp_path / "two/with_other_code", [1, 2, 4])
    write_scored(tmp_path / "two/with_other_data", [1, 2, 3], logger={"checksum": 7})
    assert found(tmp_path / "one", tmp_path / "two") == ["run", "with_other_code", "with_other_data"]
