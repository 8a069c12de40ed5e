import dataclasses

import numpy as np
import pytest
from helpers import toy_episode, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import read_manifest, write_manifest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """100 episodes of 7 steps (10 rows), ten to a shard. Episode i returns 7 * (37 * i % 100)."""
    episodes = [toy_episode(i, 7, [37 * i % 100] * 7) for i in range(100)]
    return write_toy(tmp_path_factory.mktemp("run"), episodes, shard_steps=70)


def numbers(data):
    return [int(episode.observations[0, 0]) - 1 for episode in data.episodes]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("first:20%", range(20)),
        ("last:10%", range(90, 100)),
        ("top:3%", [27, 54, 81]),
        ("shards:0", range(10)),
        ("shards:2-3", range(20, 40)),
        ("mixed", [2, 3]),
        ("medium", [20, 21]),
        ("expert", [98, 99]),
        ("all", range(100)),
        (" Shards:1 + last:50 %", range(15, 20)),
        ("first:0.001%", [0]),
    ],
)
def test_subsets_select_these_episodes(folder, spec, expected):
    data = open_dataset(folder).subset(spec)
    assert numbers(data) == list(expected)
    assert data.num_steps == 7 * len(expected)
    assert set(next(data.batches(2000, seed=0)).state[:, 0, -1] - 1) == set(expected)


def test_a_random_share_is_seeded_whole_episodes_across_the_run(folder):
    first, again, other = (numbers(open_dataset(folder).subset("10%", seed=seed)) for seed in (0, 0, 1))
    assert len(first) == 10 and first == again != other
    assert max(first) - min(first) > 50


def test_stretches_are_taken_from_each_run(folder, tmp_path):
    write_toy(tmp_path, [toy_episode(200 + i, 3) for i in range(10)])
    assert numbers(open_dataset([folder, tmp_path]).subset("first:10%")) == [*range(10), 200]


def test_the_papers_subset_is_the_head_of_every_million_rows(tmp_path):
    run = RunFolder(write_toy(tmp_path, [toy_episode(i, 7) for i in range(4)], shard_steps=14))
    manifest = read_manifest(run)
    moved = dataclasses.replace(manifest.shards[1], first_row=999_995)
    write_manifest(run, dataclasses.replace(manifest, shards=(manifest.shards[0], moved)))
    # Steps lie in rows 3-9, 13-19, 999,998-1,000,004 and 1,000,008-1,000,014. This takes 15 rows of each million.
    data = open_dataset(tmp_path).subset("paper:0.0015%")
    assert [e.observations[:-1, 1].tolist() for e in data.episodes] == [
        [*range(1, 8)],
        [1, 2],
        [*range(3, 8)],
        [*range(1, 8)],
    ]
    assert [episode.truncated for episode in data.episodes] == [False, True, False, False]
    batch = next(data.batches(1000, seed=0))
    assert len(np.unique(batch.state[..., -1], axis=0)) == data.num_steps == 21
    assert open_dataset(tmp_path).subset("million:1").num_steps == 12


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("10", "Unknown subset"),
        ("0%", "above 0%"),
        ("150%", "at most 100%"),
        ("shards:5-10", "no shard 10"),
        ("million:3", "selects none"),
        (0.1, "is text"),
    ],
)
def test_bad_subsets(folder, spec, message):
    with pytest.raises(UserError, match=message):
        open_dataset(folder).subset(spec)


def test_a_named_stretch_of_an_unfinished_run_warns(tmp_path, recwarn):
    run = RunFolder(write_toy(tmp_path, [toy_episode(i, 7, [i] * 7) for i in range(4)], shard_steps=14))
    write_manifest(run, dataclasses.replace(read_manifest(run), planned_iterations=2))
    open_dataset(tmp_path).subset("expert")
    write_manifest(run, dataclasses.replace(read_manifest(run), planned_iterations=200))
    open_dataset(tmp_path).subset("last:2%")
    assert not recwarn
    with pytest.warns(UserWarning, match="only 2 of its 200 shards"):
        assert numbers(open_dataset(tmp_path).subset("expert")) == [3]


def test_the_expert_subset_of_a_run_that_never_learned_says_what_it_holds(tmp_path):
    write_toy(tmp_path, [toy_episode(i, 7, [-3] * 7) for i in range(4)])
    with pytest.warns(UserWarning, match=r"mean return of -21\.0, against -21\.0 .* much like the rest"):
        assert "mean_return=-21" in repr(open_dataset(tmp_path).subset("expert"))
