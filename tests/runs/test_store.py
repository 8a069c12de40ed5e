"""A run folder holds whole iterations of one experiment, whatever happens to its writer."""

import errno
import os
import shutil
import signal
import sys

import pytest
from helpers import (
    SMALL_ATARI,
    TINY,
    digests,
    manifest,
    metrics,
    run,
    train,
    train_flags,
    train_tiny,
)

from batch_rl import UserError, open_dataset

# Kills the program just before or after it renames a file to the given path for the nth time.
KILLER = """
import os, signal, sys
from batch_rl.baselines.train import _main
path, left, when = sys.argv[1], int(sys.argv[2]), sys.argv[3]
def replace(source, target, real=os.replace):
    global left
    left -= str(target) == path
    if left or when == 'after':
        real(source, target)
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
os.replace = replace
_main(sys.argv[4:])
"""


@pytest.mark.slow
def test_killed_at_every_stage_of_a_commit(tmp_path, tmp_path_factory):
    options = ("Runner.num_iterations=3", "Runner.policy_period=1")
    unbroken = train_tiny(tmp_path_factory.mktemp("unbroken"), *options)
    train_tiny(tmp_path, *options, "Runner.num_iterations=1")
    flags = train_flags(tmp_path, *TINY, *options, config="cartpole.gin")
    for name, nth, when in [
        ("config.gin", 1, "before"),
        ("replay_logs/$store$_observation_ckpt.1.gz", 1, "before"),
        ("replay_logs/$store$_reward_ckpt.1.gz", 1, "before"),
        ("meta/meta.1.npz", 1, "before"),
        ("policies/policy.1.npz", 1, "before"),
        ("checkpoints/checkpoint.1.npz", 1, "before"),
        ("manifest.json", 2, "before"),  # A start writes the manifest too.
        ("manifest.json", 1, "after"),  # That start finds the checkpoint, and lists its iteration.
    ]:
        result = run([sys.executable, "-c", KILLER, tmp_path / name, nth, when, *flags])
        assert result.returncode == -signal.SIGKILL, result.stderr
        assert manifest(tmp_path)["iterations"] == (1 if when == "before" else 2)
        assert open_dataset(tmp_path).num_steps > 0
        assert all(path.name.endswith(".gz") for path in (tmp_path / "replay_logs").iterdir())
    assert len(metrics(tmp_path)) == 1  # The last kill came between the manifest and the metrics.
    train_tiny(tmp_path, *options)
    assert digests(tmp_path, "replay_logs/*", "meta/*", "policies/*.[12].npz", "manifest.json") == digests(
        unbroken, "replay_logs/*", "meta/*", "policies/*.[12].npz", "manifest.json"
    )
    assert [line["loss"] for line in metrics(tmp_path)] == [line["loss"] for line in metrics(unbroken)]


@pytest.fixture
def small_disk(tmp_path):
    if (
        sys.platform != "linux"
        or run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", tmp_path]).returncode
    ):
        pytest.skip("mounting a small file system needs root on Linux")
    yield tmp_path
    run(["umount", "--lazy", tmp_path])


@pytest.mark.slow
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


def test_metrics_newer_than_the_manifest_are_discarded(atari_run, tmp_path):
    folder = shutil.copytree(atari_run, tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 3, "steps": -1}\n{"iteration": 4, "st')
    train(folder, *SMALL_ATARI, "Runner.num_iterations=4")
    assert [(line["iteration"], line["steps"] > 0) for line in metrics(folder)] == [
        (i, True) for i in range(4)
    ]


def test_a_run_killed_before_its_last_line_of_metrics_writes_it_on_resume(atari_run, tmp_path):
    folder = shutil.copytree(atari_run, tmp_path / "run")
    (folder / "metrics.jsonl").write_bytes((folder / "metrics.jsonl").read_bytes()[:-50])
    train(folder, *SMALL_ATARI)
    assert [line["loss"] for line in metrics(folder)] == [line["loss"] for line in metrics(atari_run)]


def test_a_writer_that_is_taken_over_during_a_commit_leaves_the_manifest_alone(tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        real(source, target)
        if target.name == "checkpoint.1.npz":
            (tmp_path / ".lock/9.json").write_text("{}")

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(UserError, match="taken over"):
        train(tmp_path, *SMALL_ATARI)
    assert manifest(tmp_path)["iterations"] == 1
