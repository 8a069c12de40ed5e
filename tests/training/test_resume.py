"""One seed drives everything: however a run is broken up, it writes the same bytes."""

import os
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest
from helpers import (
    SMALL_ATARI,
    assert_same_weights,
    digests,
    last_weights,
    manifest,
    metrics,
    slow,
    train,
    train_command,
    wait_for,
)
from torsos import STRIDED

from batch_rl import UserError, open_dataset
from batch_rl.agents.learner import Learner
from batch_rl.envs.gym import GymEmulator
from batch_rl.system import machine

ENDLESS = (*SMALL_ATARI, "Runner.training_steps=1", "Runner.num_iterations=1000")


@pytest.mark.parametrize(
    "change",
    [
        ("Runner.evaluation_steps=40", "Runner.num_workers=1", "Runner.num_threads=1"),
        ("Runner.evaluation_steps=40", "Runner.concurrent_evaluation=True"),
    ],
)
@pytest.mark.slow
def test_same_bytes_again_with_evaluation_and_with_a_worker(atari_run, tmp_path, change):
    train(tmp_path, *SMALL_ATARI, *change)
    assert digests(tmp_path) == digests(atari_run)
    assert_same_weights(tmp_path, atari_run)
    assert [line["eval_return"] is not None for line in metrics(tmp_path)] == [True] * 3
    assert [line["eval_return"] for line in metrics(atari_run)] == [None] * 3


@pytest.mark.parametrize(
    ("config", "options"),
    [
        slow("dqn.gin", ()),
        slow(
            "quantile.gin",
            (*STRIDED, "QuantileNetwork.num_atoms=5", "Agent.update_horizon=3", "Agent.double_q=True"),
        ),
        slow("c51.gin", (*STRIDED, "Agent.replay_scheme='prioritized'", "Agent.update_horizon=2")),
        slow(
            "rem.gin",
            (
                *STRIDED,
                "MultiHeadNetwork.num_heads=3",
                "Runner.num_envs=3",
                "Agent.replay_scheme='prioritized'",
                "Agent.update_period=8",
            ),
        ),
        slow(
            "dqn_adam.gin",
            (*STRIDED, "Runner.num_envs=8", "Runner.compute_path='accelerator'", "Agent.batch_size=2"),
        ),
        ("dqn_adam.gin", ("Runner.num_envs=2", "Agent.update_period=16")),
        slow("random.gin", ("--game=Qbert", "Runner.num_envs=2")),
    ],
)
def test_an_extended_run_equals_an_unbroken_one(tmp_path, config, options):
    # A longer limit lets games end at different steps, so that unfinished episodes cross the checkpoint.
    several = any("num_envs" in option for option in options)
    steps = 300 if several else 121  # Two iterations overfill the replay.
    options = (*SMALL_ATARI, *options, "Runner.max_steps_per_episode=400", f"Runner.training_steps={steps}")
    whole = train(tmp_path / "whole", *options, config=config)
    parts = train(tmp_path / "parts", *options, "Runner.num_iterations=2", config=config)
    with np.load(parts / "checkpoints/checkpoint.1.npz") as saved:
        unfinished = sum(len(saved[name]) for name in saved if name.endswith("/actions"))
    assert (unfinished > 0) == (config != "random.gin" and several)
    train(parts, *options, config=config)
    assert digests(parts) == digests(whole)
    assert_same_weights(parts, whole)
    assert [line["iteration"] for line in metrics(parts)] == [0, 1, 2]
    assert sorted(path.name for path in (parts / "checkpoints").iterdir()) == [
        "checkpoint.1.npz",
        "checkpoint.2.npz",
    ]


@pytest.mark.slow
def test_preparing_updates_while_acting_changes_nothing(tmp_path, monkeypatch, library):
    options = (*SMALL_ATARI, "Runner.num_iterations=2", "Agent.replay_scheme='prioritized'")
    prepare, on_main_thread = Learner.prepare, []

    def watched(*arguments):
        on_main_thread.append(threading.current_thread() is threading.main_thread())
        return prepare(*arguments)

    def train_on(cores):
        on_main_thread.clear()
        monkeypatch.setattr("batch_rl.training._rounds.usable_cores", lambda: cores)
        return train(tmp_path / str(cores), *options), on_main_thread.count(True)

    monkeypatch.setattr(Learner, "prepare", watched)
    (plain, all_updates), (overlapped, not_prepared) = train_on(1), train_on(2)
    assert all_updates == sum(line["updates"] for line in metrics(plain)) > 50
    assert not_prepared == 2  # Only each iteration's first update has no earlier one to be prepared after.
    assert digests(plain) == digests(overlapped)
    assert_same_weights(plain, overlapped)


def test_seeds_give_different_streams(tmp_path):
    options = ("Runner.num_iterations=1", "Runner.training_steps=1", "Runner.max_steps_per_episode=30")
    runs = [train(tmp_path / str(seed), f"--seed={seed}", *options, config="random.gin") for seed in range(5)]
    assert len({open_dataset(folder).episodes[0].actions.tobytes() for folder in runs}) == 5


@pytest.fixture
def live_run(tmp_path):
    """A run in another process, with a worker, that has finished an iteration."""
    command = train_command(tmp_path, *ENDLESS, "Runner.num_workers=1")
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and metrics(tmp_path))
        yield process
        process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_stops_the_run_and_says_how_to_continue(live_run, tmp_path, number):
    os.killpg(live_run.pid, number)
    assert live_run.wait(30) == 128 + number
    message = live_run.stderr.read()
    assert "run the same command" in message and "Traceback" not in message
    assert open_dataset(tmp_path).num_steps > 0


@pytest.mark.slow
def test_a_second_process_is_refused_and_a_killed_one_leaves_nothing(live_run, tmp_path):
    with pytest.raises(UserError, match=f"being written by process {live_run.pid}"):
        train(tmp_path, *ENDLESS)
    (worker,) = psutil.Process(live_run.pid).children()
    live_run.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    live_run.wait()
    done = manifest(tmp_path)["iterations"]
    assert len(metrics(train(tmp_path, *ENDLESS, f"Runner.num_iterations={done + 1}"))) == done + 1


@pytest.mark.slow
def test_a_dead_worker_is_an_error_that_loses_nothing(live_run, tmp_path, tmp_path_factory):
    psutil.Process(live_run.pid).children()[0].kill()
    assert live_run.wait(30) == 1
    assert "emulator worker" in live_run.stderr.read()
    committed, longer = digests(tmp_path), f"Runner.num_iterations={manifest(tmp_path)['iterations'] + 1}"
    resumed = digests(train(tmp_path, *ENDLESS, longer))
    assert committed.items() < resumed.items()
    assert resumed == digests(train(tmp_path_factory.mktemp("unbroken"), *ENDLESS, longer))


@pytest.mark.slow
def test_a_change_of_platform_continues_and_says_so(tmp_path, monkeypatch, capsys):
    options = (
        *SMALL_ATARI,
        *STRIDED,
        "Runner.num_envs=2",
        "Runner.max_steps_per_episode=400",
        "Agent.replay_scheme='prioritized'",
    )
    train(tmp_path, *options, "Runner.num_iterations=1")
    before = last_weights(tmp_path)
    monkeypatch.setitem(machine.library_versions(), "ale-py", "99")
    train(tmp_path, *options)
    output = capsys.readouterr().out
    assert "not 99. It continues" in output and "unfinished episodes" in output
    _, change = manifest(tmp_path)["platforms"]
    assert (change["first_iteration"], change["platform"]["versions"]["ale-py"]) == (1, "99")
    assert any(not np.array_equal(before[name], value) for name, value in last_weights(tmp_path).items())


def test_an_environment_that_does_not_repeat_itself_cannot_resume(tmp_path, monkeypatch):
    options = ("Runner.num_envs=3", "Runner.training_steps=20", "Runner.evaluation_steps=0")
    train(tmp_path, *options, "Runner.num_iterations=1", config="cartpole.gin")
    step = GymEmulator.step
    monkeypatch.setattr(GymEmulator, "step", lambda *a: ((result := step(*a))[0] + 1, *result[1:]))
    with pytest.raises(UserError, match="did not repeat its unfinished episodes"):
        train(tmp_path, *options, "Runner.num_iterations=2", config="cartpole.gin")
