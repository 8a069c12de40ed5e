import errno
import json
import os
import threading
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from batch_rl import UserError
from batch_rl.storage import lock
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock, is_alive, read_status


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.04)
    return RunFolder(tmp_path)


def claim_from_another_node(folder, age=0, **fields):
    folder.lock.mkdir(exist_ok=True)
    path = folder.lock / "7.json"
    path.write_text(json.dumps({"state": "running", "machine": "far", "host": "far", "pid": 1, **fields}))
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_one_holder_at_a_time(folder):
    with RunLock(folder):
        assert is_alive(read_status(folder))
        with pytest.raises(UserError, match=f"process {os.getpid()}"), RunLock(folder):
            pass
    with pytest.raises(UserError, match="disk"), RunLock(folder):
        raise UserError("disk")
    assert (read_status(folder).state, read_status(folder).error) == ("failed", "disk")


def test_a_beating_heart_on_another_node_refuses(folder):
    path, done = claim_from_another_node(folder), threading.Event()

    def beat():
        while not done.wait(0.01):
            path.touch()

    threading.Thread(target=beat).start()
    try:
        with pytest.raises(UserError, match="process 1 on far"), RunLock(folder):
            pass
    finally:
        done.set()


@pytest.mark.parametrize("age", [3600, lock.STALE_SECONDS - 0.3])
def test_a_dead_nodes_claim_is_taken_over(folder, age):
    claim_from_another_node(folder, age)
    with RunLock(folder):
        assert read_status(folder).pid == os.getpid()


def test_a_requeued_job_takes_over_from_itself_without_waiting(folder, monkeypatch):
    claim_from_another_node(folder, slurm_job="5", slurm_restarts=None)
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with RunLock(folder):
        assert read_status(folder).pid == os.getpid()


def test_a_holder_that_was_taken_over_cannot_commit(folder):
    with RunLock(folder) as lock:
        claim_from_another_node(folder)
        with pytest.raises(UserError, match="taken over"):
            lock.check()
    assert read_status(folder).host == "far"


def fail_with_stale_handles(monkeypatch, owner, name, times):
    real, left = getattr(owner, name), [times]

    def stale(path, *arguments, **options):
        if ".lock" in str(path) and left[0]:
            left[0] -= 1
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, *arguments, **options)

    monkeypatch.setattr(owner, name, stale)
    monkeypatch.setattr(lock, "_PAUSES", (0,) * len(lock._PAUSES))
    return left


@pytest.mark.parametrize(("owner", "name"), [(Path, "read_bytes"), (Path, "stat"), (os, "listdir")])
def test_a_stale_handle_is_tried_again_and_never_read_as_stopped(folder, monkeypatch, owner, name):
    path = claim_from_another_node(folder)
    left = fail_with_stale_handles(monkeypatch, owner, name, times=3)
    assert read_status(folder).host == "far" and left == [0]
    left[0] = 10**6
    assert is_alive(read_status(folder))
    with pytest.raises(UserError, match="Stale file handle"), RunLock(folder):
        pass
    monkeypatch.undo()
    assert list(folder.lock.iterdir()) == [path]


def test_a_holder_outlives_a_stale_handle(folder, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 60)
    with RunLock(folder) as held:
        fail_with_stale_handles(monkeypatch, os, "listdir", times=2)
        fail_with_stale_handles(monkeypatch, Path, "rename", times=2)
        held.check()
    assert read_status(folder).state == "finished"


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("[" * 100_000, id="nested"),
        pytest.param('{"state": "finished"}' + " " * 2**20, id="huge"),
        "[]",
        '{"state": "failed"}',
        '{"state": []}',
        '{"state": "running", "seconds_left": "soon"}',
        json.dumps({"state": "running", "machine": lock._machine()}),
        json.dumps({"state": "running", "machine": lock._machine(), "host": "here", "pid": -1}),
    ],
)
def test_a_damaged_claim_tells_nothing_and_holds_nothing(folder, text):
    claim_from_another_node(folder).write_text(text)
    assert replace(read_status(folder), heartbeat=0.0) == lock.Claim(state="running", unsigned=True)
    with RunLock(folder):
        assert read_status(folder).pid == os.getpid()


def test_only_a_writer_that_gets_the_lock_clears_the_staging_folder(folder):
    with RunLock(folder):
        folder.staging.mkdir()
        (folder.staging / "1.shard.gz").touch()
        with pytest.raises(UserError, match="being written"), RunLock(folder):
            pass
    assert (folder.staging / "1.shard.gz").exists()
    with RunLock(folder):
        assert not folder.staging.exists()
