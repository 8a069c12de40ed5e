import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import toy_episode, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.dataset.reader import take_subset
from batch_rl.dataset.subset_names import check_share
from batch_rl.dataset.subsets import Selection, parse_subset
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest, write_manifest
from batch_rl.storage.provenance import Original, Player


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
        ("paper:100%", range(100)),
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
    assert [len(episode) for episode in open_dataset(tmp_path).subset("million:1").episodes] == [5, 7]
    with pytest.raises(UserError, match="only rows 0 to 1,000,014"):
        open_dataset(tmp_path).subset("million:0-2")
    data = take_subset(open_dataset(tmp_path), "paper:0.0015%", 0, check_names=False)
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
        ("million:3", "only rows 0 to 999"),
        ("million:0", "only rows 0 to 999.*'1%'"),
        ("shards:3-2", "selects none"),
        ("paper:1%", "would be 100% of these 700 steps"),
        (0.1, "is text"),
    ],
)
def test_bad_subsets(folder, spec, message):
    with pytest.raises(UserError, match=message):
        open_dataset(folder).subset(spec)


def write_returns(folder, returns, **fields):
    """A run of 7-step episodes with these returns, ten to a shard."""
    episodes = [toy_episode(i, 7, [total] + [0] * 6) for i, total in enumerate(returns)]
    run = RunFolder(write_toy(folder, episodes, shard_steps=70))
    manifest = read_manifest(run)
    write_manifest(run, dataclasses.replace(manifest, **fields))
    return open_dataset(folder)


def test_the_stages_of_an_agent_that_learned(tmp_path):
    data = write_returns(tmp_path, range(100), planned_iterations=10)
    for name, same, expected in [
        ("mixed", "first:4%+last:50%", [2, 3]),
        ("medium", "first:22%+last:9%", [20, 21]),
        ("expert", "last:2%", [98, 99]),
    ]:
        assert numbers(data.subset(name)) == numbers(data.subset(same)) == expected
    assert numbers(data.subset("last:50%+expert")) == [99]
    for part in (data.subset("first:50%"), data.subset("shards:5")):
        with pytest.raises(UserError, match="would be taken of a part"):
            part.subset("expert")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"settings": {"Runner.behaviour_policy": "'policy.3.npz'"}}, "one fixed policy.*'1%'"),
        ({"settings": {"Agent.network": "None"}}, "one fixed policy"),
        ({"parents": (Player(checksum="a1b2"),)}, "one fixed policy"),
        ({"python_policy": {}}, "one fixed policy"),
        ({"planned_iterations": 200}, "only 2 of its 200 shards.*use '(first|last):"),
        (
            {"parents": (Original(checksum=1, subset="top:10%", seed=0, ram=False),)},
            "derived from the subset 'top:10%'",
        ),
    ],
)
def test_only_a_whole_run_of_a_learner_has_stages_however_its_returns_rise(tmp_path, fields, message):
    data = write_returns(tmp_path, range(20), **fields)
    for name in ("mixed", "medium", "expert"):
        with pytest.raises(UserError, match=message):
            data.subset(name)
    assert numbers(data.subset("last:2%")) == [19]


def test_the_stages_of_a_full_length_run_keep_their_published_names(tmp_path, monkeypatch):
    monkeypatch.setattr("batch_rl.dataset.subset_names._FULL_LENGTH", 1000)
    assert numbers(write_returns(tmp_path, [0] * 100).subset("expert")) == [98, 99]


def test_a_run_that_never_learned_has_no_stages_and_one_that_collapsed_has_no_expert(tmp_path):
    flat = write_returns(tmp_path / "flat", [-21, -19] * 50)
    for name in ("mixed", "medium", "expert"):
        with pytest.raises(UserError, match=r"mean return of -20\.0 .* against -20\.0 at its start.*'1%'"):
            flat.subset(name)
    collapsed = write_returns(tmp_path / "collapsed", [*range(90), *[0] * 10])
    assert numbers(collapsed.subset("medium")) == [20, 21]
    with pytest.raises(UserError, match=r"0\.0 in its end, against 4\.5"):
        collapsed.subset("expert")


@pytest.mark.parametrize(
    ("rows", "share"), [(206_000, "4.85"), (1_500_000, "1.33"), (1_000_000, None), (4_010_000, None)]
)
def test_the_papers_subset_is_refused_where_it_is_another_share(rows, share):
    firsts = np.arange(0, rows, 1000)
    zeros = 0 * firsts
    before = Selection(zeros, zeros, zeros, zeros, zeros, zeros + 1000, firsts, zeros)
    (rule,) = parse_subset("paper:1%")
    after = rule.select(before, None)
    assert after.steps.sum() == 10_000 * -(-rows // 1_000_000)
    refused = pytest.raises(UserError, match=f"would be {share}% .* use the subset '1%'")
    with refused if share else contextlib.nullcontext():
        check_share(rule.text, [(RunFolder(Path("run")), None)], before, after)
