import json
import os
import threading
import time

import pytest

from batch_rl import UserError
from batch_rl.dataset import lock
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.lock import RunLock, is_alive, read_status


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
    assert (read_status(folder)["state"], read_status(folder)["error"]) == ("failed", "disk")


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
        assert read_status(folder)["pid"] == os.getpid()


def test_a_requeued_job_takes_over_from_itself_without_waiting(folder, monkeypatch):
    claim_from_another_node(folder, slurm_job="5", slurm_restarts=None)
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with RunLock(folder):
        assert read_status(folder)["pid"] == os.getpid()


def test_a_holder_that_was_taken_over_cannot_commit(folder):
    with RunLock(folder) as lock:
        claim_from_another_node(folder)
        with pytest.raises(UserError, match="taken over"):
            lock.check()
    assert read_status(folder)["host"] == "far"
