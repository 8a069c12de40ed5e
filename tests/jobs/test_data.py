"""What a job learns from does not depend on when it starts."""

import dataclasses
import shutil

import pytest
from helpers import BRIEF, as_flags, cli, toy_episode, train_offline

from batch_rl import DatasetWriter, UserError, custom_environment
from batch_rl.jobs._job import update_record
from batch_rl.jobs.launch import Launch
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import read_manifest, write_manifest


@pytest.fixture
def data(tiny_run, tmp_path):
    return RunFolder(shutil.copytree(tiny_run, tmp_path / "data/CartPole-v1/1"))


@pytest.fixture
def launch(tmp_path):
    flags = [f"--root={tmp_path}/runs", f"--replay_root={tmp_path}/data", "--seeds=1", *as_flags(BRIEF)]
    return lambda *more: cli("launch", *flags, "--gin_files=configs/offline/dqn.gin", *more)


def plan_more(folder):
    write_manifest(folder, dataclasses.replace(read_manifest(folder), planned_iterations=9))


def test_unfinished_data_is_refused_unless_its_shards_are_named(data, launch, tmp_path, capsys):
    plan_more(data)
    with pytest.raises(UserError, match=r"only 5 of its 9 iterations.*--subset=shards:0-4\+50%\.$"):
        launch("--subset=50%")
    with pytest.raises(UserError, match="only 5 of its 9"):
        launch("--online", "--gin_bindings=Agent.offline_share=0.5", "--gin_files=configs/cartpole.gin")
    assert not (tmp_path / "runs").exists()
    launch("--subset=shards:0-4+50%", "--dry_run")
    assert "1 to run" in capsys.readouterr().out


def test_a_published_copy_of_a_stopped_run_cannot_grow(data, launch, tmp_path):
    plan_more(data)
    stopped = shutil.move(data.root, tmp_path / "stopped")
    cli("export", stopped, data.root)
    cli("rebuild", data.root)
    assert read_manifest(data).planned_iterations == 9 and launch("--dry_run") == 0


def test_data_that_a_waiting_job_will_extend_is_refused(data, launch):
    update_record(data, iterations=7, launch_time=data.manifest.stat().st_mtime + 1)
    with pytest.raises(UserError, match="only 5 of its 7"):
        launch()


def test_data_that_a_program_is_writing_is_refused(launch, tmp_path):
    with DatasetWriter(tmp_path / "data/toy/1", custom_environment("toy", (2,), 5), shard_steps=5) as writer:
        for number in range(3):
            writer.add_episode(**toy_episode(number, 9))
        with pytest.raises(UserError, match="is still being written"):
            launch()
    assert launch("--dry_run") == 0


def test_a_run_that_has_begun_is_resumed_on_its_own_shards(data, launch, tmp_path, capsys):
    train_offline(tmp_path / "runs/CartPole-v1/1", data.root, *BRIEF, "--seed=1")
    plan_more(data)
    launch("--gin_bindings=Runner.num_iterations=3", "--dry_run")
    assert "1 to run" in capsys.readouterr().out


def test_a_job_does_not_begin_on_data_that_has_grown_since_the_launch(data, launch, monkeypatch, capsys):
    whole, start = read_manifest(data), Launch.start
    write_manifest(data, dataclasses.replace(whole.until(4), planned_iterations=4))
    monkeypatch.setattr(Launch, "start", lambda self: write_manifest(data, whole) or start(self))
    assert launch() == 1
    assert "had 4 shards at the launch and now has 5" in capsys.readouterr().err


def test_the_policy_of_a_run_that_is_still_training_is_refused(data, tmp_path):
    plan_more(data)
    flags = [f"--root={tmp_path}/runs", f"--init_root={tmp_path}/data", f"--gin_files={data.config}"]
    with RunLock(data), pytest.raises(UserError, match="is still training"):
        cli("launch", *flags, "--seeds=1")
