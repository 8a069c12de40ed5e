"""`batch-rl status` on files past its limits, and what it advises for a run that has stopped."""

import dataclasses
import json
import os
import shutil

import pytest
from helpers import cli

from batch_rl.jobs._job import read_record, update_record
from batch_rl.jobs.status import read_state, read_states
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest


@pytest.fixture
def folder(tiny_run, tmp_path):
    return RunFolder(shutil.copytree(tiny_run, tmp_path / "run"))


def test_a_huge_manifest_is_not_read_and_hides_no_other_run(folder, tiny_run, tmp_path, capsys):
    shutil.copytree(tiny_run, tmp_path / "sound")
    os.truncate(folder.manifest, 5 * 10**9)
    huge, sound = read_states(tmp_path)
    assert (huge.state, sound.state) == ("failed", "finished")
    assert "larger than" in huge.detail and " MB" in huge.detail
    assert cli("status", tmp_path) == 1
    printed = capsys.readouterr()
    assert "1 failed, 1 finished" in printed.out and printed.err == f"Error: run: {huge.detail}\n"


def test_a_deeply_nested_manifest_is_damaged(folder):
    folder.manifest.write_text("[" * 100_000)
    assert "manifest.json is damaged" in read_state(folder, "").detail


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"error": ' + "[" * 100_000, "nested deeper"),
        ('{"place": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested deeper"),
        (" " * 2**21, "limit of 1 MB"),
        ('{"launch_time": "soon"}', "got `str` - at `$.launch_time`"),
        ('{"slurm_job": [[1]]}', "got `array` - at `$.slurm_job`"),
    ],
    ids=range(5),
)
def test_a_damaged_job_record_is_named_and_the_next_launch_replaces_it(folder, text, cause):
    folder.job_record.write_text(text)
    run = read_state(folder, "")
    assert run.state == "finished" and ".job.json is damaged" in run.detail and cause in run.detail
    assert cli("status", folder.root) == 1
    update_record(folder, cores=2)
    assert read_record(folder).cores == 2 and cli("status", folder.root) == 0


def test_metrics_that_are_not_numbers_are_left_blank(folder, capsys):
    line = {"iteration": 4, "train_return": "high", "train_steps_per_second": 10**400}
    folder.metrics.write_text(json.dumps(line) + "\n")
    cli("status", folder.root)
    assert capsys.readouterr().out.splitlines()[1].split() == ["run", "finished", "5/5"]


@pytest.mark.parametrize(
    ("job", "queue", "advice"),
    [
        (None, None, "stopped. Launch again to resume it."),
        ("7_1", {"7_1"}, "in the queue as Slurm job 7_1"),
        ("7_1", {"7_2"}, "Slurm job 7_1 has left the queue, as when cancelled or preempted. Launch again"),
        ("7_1", None, "If that has left the queue, launch again"),
    ],
)
def test_a_stopped_run_says_what_to_do(folder, job, queue, advice):
    write_manifest(folder, dataclasses.replace(read_manifest(folder), planned_iterations=9))
    update_record(folder, iterations=9, launch_time=1, slurm_job=job)
    run = read_state(folder, "", lambda: queue)
    assert run.state == "stalled" and advice in run.detail
