"""However the frames are held and whichever code reads them, a reader gets the same data."""

import multiprocessing
import pickle
import shutil
import sys

import numpy as np
import pytest
from helpers import assert_same_steps, run, toy_episode, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.dataset.reader import take_subset
from batch_rl.frames import native
from batch_rl.storage.shared import reserve
from batch_rl.system import machine


def sample(data):
    subsets = (data, take_subset(data, "paper:0.01%", 0, check_names=False))  # It cuts an episode.
    return [
        *(next(part.batches(300, seed=0, n_step=n, gamma=0.9)) for part in subsets for n in (1, 3)),
        *(next(part.sequences(20, 8, seed=0)) for part in subsets),
    ]


@pytest.mark.parametrize("preload", [False, True, "decoded"])
@pytest.mark.parametrize("name", ["full_size_run", "tiny_run"])
def test_every_way_of_reading_agrees_with_the_plainest(name, preload, each_build, request, monkeypatch):
    folder = request.getfixturevalue(name)
    data = open_dataset(folder, preload=preload)
    found = [sample(data), sample(data)]  # The second time, blocks are inflated only in part.
    assert_same_steps(data, open_dataset(folder))
    monkeypatch.setattr(native, "library", lambda: None)
    np.testing.assert_equal(found, [sample(open_dataset(folder))] * 2)


def test_decoded_data_needs_no_frames_on_disk_and_travels_without_them(full_size_run, tmp_path):
    folder = shutil.copytree(full_size_run, tmp_path / "run")
    data, expected = open_dataset(folder, preload="decoded"), sample(open_dataset(folder))
    pickled = pickle.dumps(data)
    assert len(pickled) < 20_000
    np.testing.assert_equal(sample(pickle.loads(pickled)), expected)
    for path in folder.glob("replay_logs/*observation*"):
        path.unlink()
    np.testing.assert_equal(sample(data), expected)


@pytest.mark.parametrize(("preload", "word"), [("decoded", "decoded"), (True, "preloaded")])
def test_data_too_large_for_memory_is_read_from_its_files_with_a_warning(
    full_size_run, tmp_path, monkeypatch, preload, word
):
    folder = shutil.copytree(full_size_run, tmp_path / "run")
    monkeypatch.setenv(machine.RUNS_PER_HOST, str(machine.usable_memory() // 20_000))  # Each gets 20 kB.
    with pytest.warns(UserWarning, match=f"not {word}, since the frames need"):
        data = open_dataset(folder, preload=preload)
    np.testing.assert_equal(sample(data), sample(open_dataset(full_size_run)))
    shutil.rmtree(folder)
    with pytest.raises(UserError, match="is missing"):
        sample(data)


def test_a_misspelt_preload_lists_the_choices(tmp_path):
    with pytest.raises(UserError, match=r"preload.*'decoded'"):
        open_dataset(write_toy(tmp_path, [toy_episode(0, 3)]), preload="decode")


LOAD = """
import numpy as np
shelf.table("small", lambda: np.int16([-7, 300]))
assert shelf.table("large", lambda: np.arange(3)).tolist() == [0, 1, 2]
"""


def test_a_table_that_one_process_has_loaded_is_there_for_the_others():
    first, shelf = reserve([{"small": 4}, {"small": 4, "large": 4}])
    child = multiprocessing.get_context("spawn").Process(target=exec, args=(LOAD, {"shelf": shelf}))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert shelf.table("small", pytest.fail).tolist() == [-7, 300]
    # Not these: one that outgrew its place, and those of other shards.
    for other, name in ((shelf, "large"), (first, "small"), (reserve([{"small": 4}])[0], "small")):
        assert other.table(name, lambda: np.int8([1])).tolist() == [1]


FORK = """
import os, numpy as np
from batch_rl.storage.shared import reserve
before = len(os.listdir("/dev/fd"))
shelves = [reserve([{"table": 8}])[0] for _ in range(600)]
assert len(os.listdir("/dev/fd")) - before < 30
if not (child := os.fork()):
    reserve([{"table": 8}])[0].table("table", lambda: np.int8([1]))
    os._exit(0)
os.waitpid(child, 0)
assert reserve([{"table": 8}])[0].table("table", lambda: np.int8([2])).tolist() == [2]
"""


def test_many_datasets_take_few_files_and_a_forked_process_reserves_other_memory():
    result = run([sys.executable, "-c", FORK])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("preload", [False, "decoded"])
def test_a_horizon_past_every_episodes_end_gives_whole_returns(tmp_path, preload):
    data = open_dataset(write_toy(tmp_path, [toy_episode(0, 3, [1, 2, 4])]), preload=preload)
    assert set(next(data.batches(50, seed=0, n_step=10**12, gamma=1.0)).reward.tolist()) == {4, 6, 7}
