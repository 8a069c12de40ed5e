"""The bytes on disk, read without our reader."""

import gzip
import json
import zlib

import numpy as np
import pytest
from helpers import digests, manifest, toy_episode, write_toy

from batch_rl import DatasetWriter, UserError, custom_environment, open_dataset
from batch_rl.storage.npy import write_archive


def load(folder, name, index=0):
    with gzip.open(folder / "replay_logs" / f"{name}_ckpt.{index}.gz") as file:
        return np.load(file)


def test_episodes_of_five_and_six_steps(tmp_path):
    write_toy(tmp_path, [toy_episode(0, 5), toy_episode(1, 6, truncated=True)])
    frames = load(tmp_path, "$store$_observation")
    assert frames[:, 1].tolist() == [0, 0, 0, 1, 2, 3, 4, 5, 0, 0, 0, 1, 2, 3, 4, 5, 6]
    assert load(tmp_path, "$store$_action").tolist() == [0, 0, 0, 0, 1, 2, 0, 1, 0, 0, 0, 1, 2, 0, 1, 2, 0]
    assert np.flatnonzero(load(tmp_path, "$store$_terminal")).tolist() == [7, 16]
    assert load(tmp_path, "add_count").shape == () and load(tmp_path, "add_count") == 17
    assert load(tmp_path, "invalid_range").tolist() == [16, 17, 18, 19, 20]
    with np.load(tmp_path / "meta/meta.0.npz") as sidecar:
        assert sidecar["episode_first_row"].tolist() == [3, 11]
        assert sidecar["episode_truncated"].tolist() == [False, True]
        assert sidecar["final_frame"].tolist() == [[1, 6], [2, 7]]
    assert manifest(tmp_path)["shards"][0]["checksums"]["observation"] == zlib.crc32(frames.tobytes())
    data = open_dataset(tmp_path)
    assert (data.num_steps, data.num_episodes) == (11, 2)


def test_a_real_run_has_the_documented_files_and_types(full_size_run):
    types = {"observation": "uint8", "action": "int32", "reward": "float32", "terminal": "uint8"}
    names = {
        **{f"$store$_{name}": kind for name, kind in types.items()},
        "add_count": "int64",
        "invalid_range": "int64",
    }
    found = {path.name for path in (full_size_run / "replay_logs").iterdir()}
    assert found == {f"{name}_ckpt.{index}.gz" for name in names for index in (0, 1)}
    assert {name: load(full_size_run, name).dtype.name for name in names} == names
    record = manifest(full_size_run)
    assert load(full_size_run, "$store$_observation").shape == (record["shards"][0]["rows"], 84, 84)
    assert record["environment"]["action_names"] == ["NOOP", "FIRE", "RIGHT", "LEFT"]
    assert record["environment"]["rom_md5"] == "f34f08e5eb96e500e851a80be3277a56"


def test_rewards_are_clipped_and_raw_ones_kept(tmp_path):
    episodes = [toy_episode(0, 4, [50, 0, -20, 100]), toy_episode(1, 1, [-999_500])]
    first, second = open_dataset(write_toy(tmp_path, episodes, clip_rewards=True)).episodes
    assert first.rewards.tolist() == [1, 0, -1, 1]
    assert (first.raw_rewards.tolist(), first.raw_return) == ([50, 0, -20, 100], 130)
    assert second.raw_rewards.tolist() == [-999_500]


def test_equal_episodes_give_equal_bytes(tmp_path):
    first, second = (write_toy(tmp_path / name, [toy_episode(0, 40)]) for name in "ab")
    assert digests(first, "*/*.gz", "*/*.npz", "*.json") == digests(second, "*/*.gz", "*/*.npz", "*.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((3, 2), np.uint8)}, r"shape \(4, 2\), with the final frame"),
        ({"observations": np.full((4, 2), 0.5)}, "must be uint8"),
        ({"actions": [0, 1, 5]}, "0-4"),
        ({"actions": [0.5, 1, 1]}, "integer"),
        ({"rewards": [0, np.nan, 0]}, "finite"),
        ({"action_probabilities": [0.5, 2, 0.5]}, r"in \[0, 1\]"),
        ({"action_probabilities": [0.5, 1, 0.5]}, "every episode or for none"),
    ],
)
def test_the_writer_refuses_a_bad_episode_and_keeps_the_good(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        write_toy(tmp_path, [toy_episode(0, 5), {**toy_episode(1, 3), **change}])
    assert open_dataset(tmp_path).num_steps == 5


def test_the_writer_never_overwrites(tmp_path):
    write_toy(tmp_path, [toy_episode(0, 5)])
    with pytest.raises(UserError, match="not an empty folder"):
        DatasetWriter(tmp_path, custom_environment("toy", (2,), 5))


def test_a_newer_format_is_refused(tmp_path):
    write_toy(tmp_path, [toy_episode(0, 5)])
    (tmp_path / "manifest.json").write_text(json.dumps({**manifest(tmp_path), "format_version": 4}))
    with pytest.raises(UserError, match=r"version 4.*Upgrade"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("compress", [False, True])
def test_numpy_reads_an_archive_whatever_the_arrays_layout_in_memory(tmp_path, compress):
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = {
        "transposed": grid.T,
        "column": grid[:, 1],
        "scalar": np.array(7, np.int32),
        "empty": grid[:0],
        "flags": grid > 2,
    }
    with open(tmp_path / "arrays.npz", "wb") as file:
        write_archive(file, arrays, compress=compress)
    with np.load(tmp_path / "arrays.npz") as found:
        for name, array in arrays.items():
            np.testing.assert_array_equal(found[name], array, strict=True)
