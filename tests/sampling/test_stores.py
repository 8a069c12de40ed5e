"""However the frames are held and whichever code reads them, a reader gets the same data."""

import gc
import pickle
import shutil
import weakref

import numpy as np
import pytest
from helpers import toy_episode, write_games, write_toy

from batch_rl import UserError, open_dataset, open_games
from batch_rl.dataset.batches import read_batch
from batch_rl.dataset.games import game_index
from batch_rl.dataset.reader import step_index, take_subset
from batch_rl.frames import native
from batch_rl.storage import shard_writer
from batch_rl.system import machine


def sample(data):
    subsets = (data, take_subset(data, "paper:0.01%", 0, check_names=False))  # It cuts an episode.
    last_steps = np.cumsum([len(episode) for episode in data.episodes[:3]]) - 1
    return [
        *(next(part.batches(24, seed=0, n_step=n, gamma=0.9)) for part in subsets for n in (1, 3, 40)),
        *(read_batch(step_index(data), np.append(last_steps, last_steps[:2] + 1), n, 0.9) for n in (1, 3)),
        *(next(part.sequences(20, 4, seed=0)) for part in subsets),
        *(part.episodes[-1].observations for part in subsets),
    ]


@pytest.mark.parametrize("name", ["full_size_run", "tiny_run"])
def test_every_way_of_reading_agrees_with_the_plainest(name, each_build, request, monkeypatch):
    folder = request.getfixturevalue(name)
    with monkeypatch.context() as patch:
        patch.setattr(native, "library", lambda: None)
        expected = sample(open_dataset(folder))
    for preload in (False, True, "decoded"):
        data = open_dataset(folder, preload=preload)
        for _ in range(2):  # The second time, blocks are inflated only in part.
            np.testing.assert_equal(sample(data), expected)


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


@pytest.mark.parametrize("preload", [False, "decoded"])
def test_a_horizon_past_every_episodes_end_gives_whole_returns(tmp_path, preload):
    data = open_dataset(write_toy(tmp_path, [toy_episode(0, 3, [1, 2, 4])]), preload=preload)
    assert set(next(data.batches(50, seed=0, n_step=10**12, gamma=1.0)).reward.tolist()) == {4, 6, 7}


def test_a_decoded_subset_keeps_only_its_own_steps(tmp_path, each_build):
    write_toy(tmp_path, [toy_episode(i, 30, np.full(30, i)) for i in range(6)], shard_steps=90)
    data = open_dataset(tmp_path).subset("top:30%")
    expected = next(open_dataset(tmp_path).subset("top:30%").batches(200, seed=0, n_step=2))
    index = step_index(data)
    index.load("decoded", lambda share: None)
    shutil.rmtree(tmp_path)
    np.testing.assert_equal(next(data.batches(200, seed=0, n_step=2)), expected)
    assert [len(table._actions) for table in index._steps._kept] == [2 * (3 + 30)]
    assert "actions" not in vars(index.shards.open(1))


def test_whole_shards_of_many_games_can_be_decoded(tmp_path):
    games = open_games(write_games(tmp_path))
    expected = next(games.batches(300, seed=0))
    game_index(games).load("decoded", lambda share: None)
    shutil.rmtree(tmp_path)
    np.testing.assert_equal(next(games.batches(300, seed=0)), expected)


def test_a_dropped_dataset_frees_its_frames_at_once(tmp_path):
    data = open_dataset(write_toy(tmp_path, [toy_episode(0, 3)]), preload=True)
    next(data.batches())
    shard = weakref.ref(step_index(data).shards.open(0))
    gc.disable()
    try:
        del data
        assert shard() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("action", lambda values: values[:-1]),
        ("reward", lambda values: values[:, None]),
        ("episode_length", lambda values: values + np.array([9, -9])),
        ("episode_length", lambda values: values + np.array([0.5, -0.5])),
    ],
)
def test_arrays_that_pass_their_checksums_but_do_not_fit_together_are_refused(
    tmp_path, monkeypatch, name, change
):
    part = "_sidecar" if name.startswith("episode") else "_row_arrays"
    honest = getattr(shard_writer, part)
    monkeypatch.setattr(shard_writer, part, lambda logs: honest(logs) | {name: change(honest(logs)[name])})
    write_toy(tmp_path, [toy_episode(0, 3), toy_episode(1, 3)])
    with pytest.raises(UserError, match=r"is damaged.* are not those"):
        next(open_dataset(tmp_path).batches())
