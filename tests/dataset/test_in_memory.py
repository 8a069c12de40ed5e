"""However the frames are held and whichever code reads them, a reader gets the same data."""

import multiprocessing
import pickle
import shutil

import numpy as np
import pytest
from helpers import assert_same_steps, toy_episode, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.dataset import index
from batch_rl.dataset.shared import SharedTables
from batch_rl.frames import native


def sample(data):
    subsets = (data, data.subset("paper:30%"))
    return [
        *(next(part.batches(300, seed=0, n_step=n, gamma=0.9)) for part in subsets for n in (1, 3)),
        *(next(part.sequences(20, 8, seed=0)) for part in subsets),
    ]


@pytest.mark.parametrize("preload", [False, True, "decoded"])
@pytest.mark.parametrize("run", ["full_size_run", "tiny_run"])
def test_every_way_of_reading_agrees_with_the_plainest(run, preload, each_build, request, monkeypatch):
    folder = request.getfixturevalue(run)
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


def test_data_too_large_to_decode_is_read_from_its_files_with_a_warning(full_size_run, monkeypatch):
    monkeypatch.setattr(index, "usable_memory", lambda: 400_000)
    with pytest.warns(UserWarning, match="not decoded, since the frames need"):
        data = open_dataset(full_size_run, preload="decoded")
    np.testing.assert_equal(sample(data), sample(open_dataset(full_size_run)))


def test_a_misspelt_preload_lists_the_choices(tmp_path):
    with pytest.raises(UserError, match=r"preload.*'decoded'"):
        open_dataset(write_toy(tmp_path, [toy_episode(0, 3)]), preload="decode")


def test_a_table_that_one_process_has_loaded_is_there_for_the_others():
    tables = SharedTables([{"small": 4}, {"small": 4, "large": 4}])
    child = multiprocessing.get_context("spawn").Process(target=exec, args=(LOAD, {"tables": tables}))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert tables.shelf(1).table("small", pytest.fail).tolist() == [-7, 300]
    # Not these: one that outgrew its place, another shard's, and that of a copy.
    for shelf, name in (
        (tables.shelf(1), "large"),
        (tables.shelf(0), "small"),
        (pickle.loads(pickle.dumps(tables)).shelf(1), "small"),
    ):
        assert shelf.table(name, lambda: np.int8([1])).tolist() == [1]


LOAD = """
import numpy as np
tables.shelf(1).table("small", lambda: np.int16([-7, 300]))
assert tables.shelf(1).table("large", lambda: np.arange(3)).tolist() == [0, 1, 2]
"""
