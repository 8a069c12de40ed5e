"""A run folder holds whole iterations of one experiment, whatever happens to its writer."""

import errno
import json
import os
import shutil
import signal
import sys
from subprocess import PIPE, Popen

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

# For each line that it reads, it forks a run and kills it just before or after the nth rename of a file to a path.
# Forking spares each run the time of its imports.
KILLER = """
import json, os, signal, sys
import flax.linen, gymnasium, optax, tensorboardX
import batch_rl.training.online, batch_rl.training.run
from batch_rl.baselines.train import _main
def replace(source, target, real=os.replace):
    global left
    left -= str(target) == path
    if left or when == 'after':
        real(source, target)
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
for line in sys.stdin:
    path, left, when = json.loads(line)
    if not os.fork():
        os.dup2(2, 1)
        os.replace = replace
        _main(sys.argv[1:])
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.slow
def test_killed_at_every_stage_of_a_commit(tmp_path, tmp_path_factory):
    options = ("Runner.num_iterations=3", "Runner.policy_period=1")
    unbroken = train_tiny(tmp_path_factory.mktemp("unbroken"), *options)
    train_tiny(tmp_path, *options, "Runner.num_iterations=1")
    flags = train_flags(tmp_path, *TINY, *options, config="cartpole.gin")
    stages = [
        ("config.gin", 1, "before"),
        ("replay_logs/$store$_observation_ckpt.1.gz", 1, "before"),
        ("replay_logs/$store$_reward_ckpt.1.gz", 1, "before"),
        ("meta/meta.1.npz", 1, "before"),
        ("policies/policy.1.npz", 1, "before"),
        ("checkpoints/checkpoint.1.npz", 1, "before"),
        ("manifest.json", 2, "before"),  # A start writes the manifest too.
        ("manifest.json", 1, "after"),  # That start finds the checkpoint, and lists its iteration.
    ]
    with Popen(
        [sys.executable, "-c", KILLER, *map(str, flags)], stdin=PIPE, stdout=PIPE, text=True
    ) as killer:
        for name, nth, when in stages:
            print(json.dumps([str(tmp_path / name), nth, when]), file=killer.stdin, flush=True)
            assert int(killer.stdout.readline()) == -signal.SIGKILL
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


def test_a_write_that_fails_loses_only_its_iteration(tiny_run, tmp_path, monkeypatch):
    def fsync(descriptor):
        if (tmp_path / "meta/meta.1.npz").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(UserError, match=r"checkpoint\.1\.npz: No space left"):
            train_tiny(tmp_path)
    assert digests(train_tiny(tmp_path)) == digests(tiny_run)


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


def test_metrics_newer_than_the_manifest_are_discarded(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 5, "steps": -1}\n{"iteration": 6, "st')
    lines = metrics(train_tiny(folder, "Runner.num_iterations=6"))
    assert [(line["iteration"], line["steps"] > 0) for line in lines] == [(i, True) for i in range(6)]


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
        train_tiny(tmp_path)
    assert manifest(tmp_path)["iterations"] == 1


def test_a_writer_that_is_taken_over_while_it_plays_again_deletes_no_checkpoint(
    tiny_run, tmp_path, monkeypatch
):
    def replace(source, target, real=os.replace):
        real(source, target)
        if target.name == "checkpoint.2.npz":
            (folder / ".lock/99.json").write_text("{}")

    folder = shutil.copytree(tiny_run, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")
    (folder / "redo.txt").touch()
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(UserError, match="taken over"):
        train_tiny(folder)
    assert len(list(folder.glob("checkpoints/*"))) == 3
