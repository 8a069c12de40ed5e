"""Arrays that worker processes share."""

import multiprocessing
import sys

import numpy as np
import pytest
from helpers import run

from batch_rl.storage.shared import reserve

LOAD = """
import numpy as np
shared.get("small", lambda: np.int16([-7, 300]))
assert shared.get("large", lambda: np.arange(3)).tolist() == [0, 1, 2]
"""


def test_an_array_that_one_process_has_loaded_is_there_for_the_others():
    first, shared = reserve([{"small": 4}, {"small": 4, "large": 4}])
    child = multiprocessing.get_context("spawn").Process(target=exec, args=(LOAD, {"shared": shared}))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert shared.get("small", pytest.fail).tolist() == [-7, 300]
    # Not these: one that outgrew its place, and those of other shards.
    for other, name in ((shared, "large"), (first, "small"), (reserve([{"small": 4}])[0], "small")):
        assert other.get(name, lambda: np.int8([1])).tolist() == [1]


FORK = """
import os, numpy as np
from batch_rl.storage.shared import reserve
before = len(os.listdir("/dev/fd"))
reserved = [reserve([{"table": 8}])[0] for _ in range(600)]
assert len(os.listdir("/dev/fd")) - before < 30
if not (child := os.fork()):
    reserve([{"table": 8}])[0].get("table", lambda: np.int8([1]))
    os._exit(0)
os.waitpid(child, 0)
assert reserve([{"table": 8}])[0].get("table", lambda: np.int8([2])).tolist() == [2]
"""


def test_many_datasets_take_few_files_and_a_forked_process_reserves_other_memory():
    result = run([sys.executable, "-c", FORK])
    assert result.returncode == 0, result.stderr
