"""A run's policy is that of its newest finished iteration, however it stopped."""

import json
import shutil

import numpy as np
import pytest
from helpers import FIXTURES, TINY, assert_same_weights, cli, digests, last_weights, train_tiny

import batch_rl
from batch_rl import UserError
from batch_rl.runs.policies import load_policy


def stopped_after(folder, iteration):
    def stop(line):
        if line["iteration"] == iteration:
            raise KeyboardInterrupt

    bindings = (*TINY[1:], "Runner.policy_period=10", "Runner.num_iterations=8")
    with pytest.raises(KeyboardInterrupt):
        batch_rl.train(
            folder, gin_files="configs/cartpole.gin", gin_bindings=bindings, seed=1, on_iteration=stop
        )
    return folder


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return stopped_after(tmp_path_factory.mktemp("stopped"), 3)


def test_every_command_takes_the_newest_weights(stopped, tmp_path, capsys):
    ended = train_tiny(tmp_path / "ended", "Runner.num_iterations=4")
    cli("collect", stopped, tmp_path / "collected", "--steps=1")
    assert_same_weights(tmp_path / "collected", ended)
    idle = ("Runner.num_iterations=1", "Agent.min_replay_history=100")
    assert_same_weights(train_tiny(tmp_path / "tuned", *idle, f"--init_checkpoint_dir={stopped}"), ended)
    scores = []
    for run in (stopped, ended):
        capsys.readouterr()
        cli("evaluate", run, "--episodes=3", "--json")
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0]["iteration"] == 3 and scores[0]["returns"] == scores[1]["returns"]


def test_a_run_that_version_0_2_stopped_gives_its_newest_weights_and_is_left_as_it_is():
    folder = FIXTURES / "0.2.0/stopped"
    before, policy = digests(folder, "**/*"), load_policy(folder)
    name = "params/Dense_0/kernel"
    with np.load(folder / "checkpoints/checkpoint.3.npz") as checkpoint:
        np.testing.assert_array_equal(
            policy.saved.arrays[f"weights/{name}"], checkpoint[f"learner/online/{name}"]
        )
    assert not np.array_equal(policy.saved.arrays[f"weights/{name}"], last_weights(folder)[f"weights/{name}"])
    assert policy.iteration == 3 and digests(folder, "**/*") == before


def test_a_checkpoint_that_a_kill_left_uncommitted_is_not_taken(stopped, tiny_run, tmp_path):
    folder = shutil.copytree(stopped, tmp_path / "run")
    shutil.copy(tiny_run / "checkpoints/checkpoint.4.npz", folder / "checkpoints")
    assert load_policy(folder).iteration == 3


def test_an_older_policy_never_stands_in_for_lost_weights(stopped, tmp_path):
    folder = shutil.copytree(stopped, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="has finished iteration 3, but has lost"):
        load_policy(folder)
    assert load_policy(folder, 0).iteration == 0


def test_what_began_from_a_stopped_run_resumes_after_that_has_trained_on(stopped, tmp_path):
    source = shutil.copytree(stopped, tmp_path / "source")
    collect = ("collect", source, tmp_path / "collected", "--shard_steps=10")
    tune = (tmp_path / "tuned", f"--init_checkpoint_dir={source}")
    cli(*collect, "--steps=10")
    train_tiny(*tune, "Runner.num_iterations=1")
    first = last_weights(tmp_path / "collected")
    train_tiny(source, "Runner.num_iterations=8", "Runner.policy_period=10")
    cli(*collect, "--steps=20")
    train_tiny(*tune, "Runner.num_iterations=2")
    np.testing.assert_equal(last_weights(tmp_path / "collected"), first)
    assert load_policy(tmp_path / "tuned").iteration == load_policy(tmp_path / "collected").iteration == 1
