"""One seed drives everything: however a run is broken up, it writes the same bytes."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from helpers import (
    SMALL_ATARI,
    assert_same_weights,
    digests,
    flip_byte,
    last_weights,
    manifest,
    metrics,
    run,
    train,
    train_command,
    wait_for,
)

from batch_rl import UserError, open_dataset
from batch_rl.experiment import _machine

ENDLESS = (*SMALL_ATARI, "Runner.num_iterations=1000")


@pytest.mark.parametrize(
    "change",
    [
        (),
        ("Runner.evaluation_steps=40",),
        ("Runner.evaluation_steps=40", "Runner.concurrent_evaluation=True"),
        ("Runner.num_workers=1",),
    ],
)
def test_same_bytes_again_with_evaluation_and_with_a_worker(atari_run, tmp_path, change):
    train(tmp_path, *SMALL_ATARI, *change)
    assert digests(tmp_path) == digests(atari_run)
    assert_same_weights(tmp_path, atari_run)
    evaluated = any("evaluation_steps" in binding for binding in change)
    assert [line["eval_return"] is not None for line in metrics(tmp_path)] == [evaluated] * 3


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("dqn.gin", ()),
        ("quantile.gin", ("QuantileNetwork.num_atoms=5", "Agent.update_horizon=3", "Agent.double_q=True")),
        ("c51.gin", ("Agent.replay_scheme='prioritized'", "Agent.update_horizon=2")),
        (
            "rem.gin",
            ("MultiHeadNetwork.num_heads=3", "Runner.num_envs=3", "Agent.replay_scheme='prioritized'"),
        ),
        ("dqn_adam.gin", ("Runner.num_envs=8", "Runner.compute_path='accelerator'", "Agent.batch_size=2")),
        ("random.gin", ("--game=Qbert", "Runner.num_envs=2")),
    ],
)
def test_an_extended_run_equals_an_unbroken_one(tmp_path, config, options):
    # A longer limit lets games end at different steps, so that unfinished episodes cross the checkpoint.
    options = (*SMALL_ATARI, *options, "Runner.max_steps_per_episode=400", "Runner.training_steps=300")
    whole = train(tmp_path / "whole", *options, config=config)
    parts = train(tmp_path / "parts", *options, "Runner.num_iterations=2", config=config)
    with np.load(parts / "checkpoints/checkpoint.1.npz") as saved:
        unfinished = sum(len(saved[name]) for name in saved if name.endswith("/actions"))
    assert (unfinished > 0) == any("num_envs" in option for option in options)
    train(parts, *options, config=config)
    assert digests(parts) == digests(whole)
    assert_same_weights(parts, whole)
    assert [line["iteration"] for line in metrics(parts)] == [0, 1, 2]
    assert sorted(path.name for path in (parts / "checkpoints").iterdir()) == [
        "checkpoint.1.npz",
        "checkpoint.2.npz",
    ]


def test_bytes_do_not_depend_on_the_number_of_workers(tmp_path):
    runs = [
        train(tmp_path / str(n), *SMALL_ATARI, "Runner.num_envs=4", f"Runner.num_workers={n}") for n in (0, 3)
    ]
    assert digests(runs[0]) == digests(runs[1])


def test_preparing_updates_while_acting_changes_nothing(tmp_path, monkeypatch):
    runs = []
    for cores in (1, 2):
        monkeypatch.setattr("batch_rl.baselines._rounds.usable_cores", lambda cores=cores: cores)
        runs.append(train(tmp_path / str(cores), *SMALL_ATARI, "Agent.replay_scheme='prioritized'"))
    assert digests(runs[0]) == digests(runs[1])
    assert_same_weights(*runs)


def test_seeds_give_different_streams(tmp_path):
    options = ("Runner.num_iterations=1", "Runner.training_steps=1", "Runner.max_steps_per_episode=30")
    runs = [train(tmp_path / str(seed), f"--seed={seed}", *options, config="random.gin") for seed in range(5)]
    assert len({open_dataset(folder).episodes[0].actions.tobytes() for folder in runs}) == 5


# Kills the program just before its nth rename into the run folder, or just after the last.
KILLER = """
import os, signal, sys
from batch_rl.baselines.train import _main
left, real = int(sys.argv[1]), os.replace
def replace(source, target):
    global left
    left -= 1
    if left == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    real(source, target)
    if left == 1 and sys.argv[2] == 'after':
        os.kill(os.getpid(), signal.SIGKILL)
os.replace = replace
_main(sys.argv[3:])
"""


def test_killed_at_every_stage_of_a_commit(atari_run, tmp_path):
    options = (*SMALL_ATARI, "Runner.policy_period=1")
    train(tmp_path, *options, "Runner.num_iterations=1")
    # A start renames 3 files. A commit renames 6 shard files, the sidecar, policy, checkpoint and manifest.
    for rename, when in [*((n, "before") for n in (2, 4, 5, 10, 11, 12, 13)), (14, "after")]:
        result = run([sys.executable, "-c", KILLER, rename, when, *train_command(tmp_path, *options)[3:]])
        assert result.returncode == -signal.SIGKILL, result.stderr
        assert manifest(tmp_path)["iterations"] == (1 if when == "before" else 2)
        assert open_dataset(tmp_path).num_steps > 0
        assert all(path.name.endswith(".gz") for path in (tmp_path / "replay_logs").iterdir())
    assert len(metrics(tmp_path)) == 1  # The last kill came between the manifest and the metrics.
    train(tmp_path, *options)
    assert digests(tmp_path, "replay_logs/*", "meta/*", "policies/*.[12].npz", "manifest.json") == digests(
        atari_run, "replay_logs/*", "meta/*", "policies/*.[12].npz", "manifest.json"
    )
    assert [line["loss"] for line in metrics(tmp_path)] == [line["loss"] for line in metrics(atari_run)]


@pytest.fixture
def small_disk(tmp_path):
    if (
        sys.platform != "linux"
        or run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", tmp_path]).returncode
    ):
        pytest.skip("mounting a small file system needs root on Linux")
    yield tmp_path
    run(["umount", "--lazy", tmp_path])


def test_a_disk_that_really_fills(atari_run, small_disk):
    with pytest.raises(UserError, match=r"No space left.*same command"):
        train(small_disk, *SMALL_ATARI)
    assert manifest(small_disk)["iterations"] in (1, 2)
    assert run(["mount", "-o", "remount,size=64m", small_disk]).returncode == 0
    assert digests(train(small_disk, *SMALL_ATARI)) == digests(atari_run)


def test_a_write_that_fails_loses_only_its_iteration(atari_run, tmp_path, monkeypatch):
    def fsync(descriptor):
        if (tmp_path / "meta/meta.1.npz").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(UserError, match=r"checkpoint\.1\.npz: No space left"):
            train(tmp_path, *SMALL_ATARI)
    assert digests(train(tmp_path, *SMALL_ATARI)) == digests(atari_run)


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
def test_a_signal_stops_the_run_and_says_how_to_continue(live_run, tmp_path, number):
    os.killpg(live_run.pid, number)
    assert live_run.wait(30) == 128 + number
    message = live_run.stderr.read()
    assert "run the same command" in message and "Traceback" not in message
    assert open_dataset(tmp_path).num_steps > 0


def test_a_second_process_is_refused_and_a_killed_one_leaves_nothing(live_run, tmp_path):
    with pytest.raises(UserError, match=f"being written by process {live_run.pid}"):
        train(tmp_path, *ENDLESS)
    (worker,) = psutil.Process(live_run.pid).children()
    live_run.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    live_run.wait()
    done = manifest(tmp_path)["iterations"]
    assert len(metrics(train(tmp_path, *SMALL_ATARI, f"Runner.num_iterations={done + 1}"))) == done + 1


def test_a_dead_worker_is_an_error(live_run):
    psutil.Process(live_run.pid).children()[0].kill()
    assert live_run.wait(30) == 1
    assert "emulator worker" in live_run.stderr.read()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--game=Pong", "game: Breakout, not Pong"),
        ("--seed=2", "Runner.seed: 1, not 2"),
        ("--nosticky_actions", "sticky_actions: True, not False"),
        ("Agent.gamma=0.5", "Agent.gamma: 0.99, not 0.5"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_written(atari_run, change, named):
    before = digests(atari_run, "**/*")
    with pytest.raises(UserError, match=named):
        train(atari_run, *SMALL_ATARI, change)
    assert digests(atari_run, "**/*") == before


@pytest.mark.parametrize(
    ("harm", "named"),
    [
        (lambda run: flip_byte(run / "checkpoints/checkpoint.2.npz"), r"checkpoint\.2\.npz is damaged"),
        (lambda run: (run / "checkpoints/checkpoint.2.npz").unlink(), r"checkpoint\.2\.npz is missing"),
        (
            lambda run: shutil.copy(
                run / "checkpoints/checkpoint.1.npz", run / "checkpoints/checkpoint.2.npz"
            ),
            "another run",
        ),
        (lambda run: (run / "manifest.json").unlink(), r"manifest\.json is missing"),
    ],
)
def test_damage_is_never_a_silent_restart(atari_run, tmp_path, harm, named):
    folder = shutil.copytree(atari_run, tmp_path / "run")
    harm(folder)
    with pytest.raises(UserError, match=named):
        train(folder, *SMALL_ATARI, "Runner.num_iterations=4")
    assert digests(folder) == digests(atari_run)


def test_metrics_newer_than_the_manifest_are_discarded(atari_run, tmp_path):
    folder = shutil.copytree(atari_run, tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 3, "steps": -1}\n{"iteration": 4, "st')
    train(folder, *SMALL_ATARI, "Runner.num_iterations=4")
    assert [(line["iteration"], line["steps"] > 0) for line in metrics(folder)] == [
        (i, True) for i in range(4)
    ]


def test_a_change_of_platform_continues_and_says_so(tmp_path, monkeypatch, capsys):
    options = (
        *SMALL_ATARI,
        "Runner.num_envs=2",
        "Runner.max_steps_per_episode=400",
        "Agent.replay_scheme='prioritized'",
    )
    train(tmp_path, *options, "Runner.num_iterations=1")
    before = last_weights(tmp_path)
    monkeypatch.setitem(_machine.library_versions(), "ale-py", "99")
    train(tmp_path, *options)
    output = capsys.readouterr().out
    assert "not 99. It continues" in output and "unfinished episodes" in output
    assert [shard["platform"]["ale-py"] == "99" for shard in manifest(tmp_path)["shards"]] == [
        False,
        True,
        True,
    ]
    assert any(not np.array_equal(before[name], value) for name, value in last_weights(tmp_path).items())
