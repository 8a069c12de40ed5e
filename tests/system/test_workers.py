import os
import subprocess
import sys
import time

import psutil
import pytest
from helpers import wait_for

from batch_rl.errors import Crash
from batch_rl.system.workers import Workers


def test_results_errors_and_a_death_reach_the_caller():
    with Workers(1) as workers:
        assert workers.submit(divmod, 7, 2).result() == (3, 1)
        with pytest.raises(ZeroDivisionError):
            workers.submit(divmod, 7, 0).result()
        with pytest.raises(Crash, match="died"):
            workers.submit(os._exit, 1).result()


def test_leaving_the_block_ends_a_busy_worker():
    with Workers(1) as workers:
        pid = workers.submit(os.getpid).result()
        wait_for(workers.submit(time.sleep, 1000).running)
    assert pid != os.getpid() and not psutil.pid_exists(pid)


def test_a_busy_worker_ends_with_a_parent_that_is_killed():
    code = """
import os, time
from batch_rl.system.workers import Workers
workers = Workers(1)
print(workers.submit(os.getpid).result(), flush=True)
workers.submit(time.sleep, 1000).result()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
