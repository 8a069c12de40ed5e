import collections
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import run, toy_episode, write_toy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from batch_rl import DatasetWriter, UserError, custom_environment, open_dataset


def naive_state(episode, step, stack_size):
    padded = np.concatenate([np.zeros((stack_size - 1, 2), np.uint8), episode["observations"]])
    return padded[step : step + stack_size].T


# Lengths around the 16-row blocks, with and without the padding rows.
LENGTHS = st.one_of(st.sampled_from([1, 2, 3, 12, 13, 14, 15, 16, 17, 29, 32]), st.integers(1, 50))


@settings(max_examples=45)
@given(
    shapes=st.lists(st.tuples(LENGTHS, st.booleans()), min_size=1, max_size=6),
    stack_size=st.sampled_from([1, 2, 4, 18]),
    shard_steps=st.integers(1, 60),
    n_step=st.integers(1, 20),
    preload=st.booleans(),
)
def test_writer_reader_and_samplers_match_a_naive_model(shapes, stack_size, shard_steps, n_step, preload):
    model = [toy_episode(i, length, truncated=truncated) for i, (length, truncated) in enumerate(shapes)]
    with tempfile.TemporaryDirectory() as folder:
        write_toy(Path(folder), model, stack_size=stack_size, shard_steps=shard_steps)
        data = open_dataset(folder, preload=preload)
        assert data.num_steps == sum(length for length, _ in shapes)
        for episode, expected in zip(data.episodes, model, strict=True):
            for name, value in expected.items():
                np.testing.assert_array_equal(getattr(episode, name), value)
        batch = next(data.batches(48, seed=0, n_step=n_step, gamma=0.5))
        windows = next(data.sequences(7, 12, seed=0))
    for state, action, reward, next_state, terminal, truncated, discount in zip(*batch, strict=True):
        episode, step = model[state[0, -1] - 1], int(state[1, -1]) - 1
        rewards = episode["rewards"][step : step + n_step]
        ends = step + len(rewards) == len(episode["rewards"])
        np.testing.assert_array_equal(state, naive_state(episode, step, stack_size))
        np.testing.assert_array_equal(next_state, naive_state(episode, step + len(rewards), stack_size))
        assert action == episode["actions"][step]
        assert reward == pytest.approx(sum(r * 0.5**k for k, r in enumerate(rewards)))
        assert (terminal, truncated) == (ends and not episode["truncated"], ends and episode["truncated"])
        assert discount == (0 if terminal else 0.5 ** len(rewards))
    for state, action, reward, return_to_go, timestep, mask, raw_reward in zip(*windows, strict=True):
        episode = model[state[0, 0, -1] - 1]
        steps = np.arange(timestep[0], len(episode["actions"]))[:7]
        assert mask.tolist() == [k < len(steps) for k in range(7)]
        np.testing.assert_array_equal(state[mask], [naive_state(episode, t, stack_size) for t in steps])
        np.testing.assert_array_equal([timestep[mask], action[mask]], [steps, episode["actions"][steps]])
        np.testing.assert_array_equal([reward[mask], raw_reward[mask]], [episode["rewards"][steps]] * 2)
        np.testing.assert_array_equal(return_to_go[mask], [episode["rewards"][t:].sum() for t in steps])
        assert not state[~mask].any() and not return_to_go[~mask].any()


def test_returns_to_go(tmp_path):
    write_toy(tmp_path, [toy_episode(0, 3, [1, 0, 2]), toy_episode(1, 1, [5])], clip_rewards=True)
    assert [episode.returns_to_go.tolist() for episode in open_dataset(tmp_path).episodes] == [[3, 2, 2], [5]]


def test_the_raw_reward_of_a_window_steps_its_return_to_go(tmp_path):
    write_toy(tmp_path, [toy_episode(0, 3, [7, -4, 2])], clip_rewards=True)
    windows = next(open_dataset(tmp_path).sequences(4, 30, seed=0))
    first = windows.timestep[:, 0].argmin()
    assert windows.reward[first].tolist() == [1, -1, 1, 0]
    assert windows.raw_reward[first].tolist() == [7, -4, 2, 0]
    assert windows.return_to_go[first].tolist() == [5, -2, 2, 0]
    np.testing.assert_array_equal(
        (windows.return_to_go - windows.raw_reward)[:, :-1], windows.return_to_go[:, 1:]
    )


def test_eight_steps_are_eight_transitions_with_one_terminal(tmp_path):
    batch = next(open_dataset(write_toy(tmp_path, [toy_episode(0, 8)])).batches(400, seed=0))
    seen = set(zip(batch.state[:, 1, -1].tolist(), batch.terminal.tolist(), strict=True))
    assert seen == {(step, step == 8) for step in range(1, 9)}
    assert batch.state[batch.state[:, 1, -1] == 1][0].T.tolist() == [[0, 0], [0, 0], [0, 0], [1, 1]]


def test_sampling_is_seeded_and_uniform_over_the_steps_of_all_runs(tmp_path):
    write_toy(tmp_path / "1", [toy_episode(0, 2), toy_episode(1, 30)], shard_steps=1)
    write_toy(tmp_path / "2", [toy_episode(2, 7)])
    data = open_dataset([tmp_path, tmp_path / "1/replay_logs"])  # Named twice, counted once.
    counts = collections.Counter(map(bytes, next(data.batches(8000, seed=0)).state[..., -1]))
    assert len(counts) == data.num_steps == 39
    assert chisquare(list(counts.values())).pvalue > 0.01
    first, again, other = (next(data.batches(seed=seed)).state for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_atari_batches_and_episodes(full_size_run):
    data = open_dataset(full_size_run)
    batch = next(data.batches(seed=0))
    assert (batch.state.shape, batch.state.dtype) == ((32, 84, 84, 4), np.uint8)
    np.testing.assert_array_equal(batch.state[..., 1:], batch.next_state[..., :-1])
    assert set(data.episodes[-1].action_probabilities) == {0.25}
    assert len(data.episodes[1:3]) == 2
    with pytest.raises(IndexError, match="no episode 99"):
        data.episodes[99]


def test_actions_come_from_the_manifest_and_unknown_fields_are_none(tmp_path):
    data = open_dataset(write_toy(tmp_path, [toy_episode(0, 2)]))
    assert (data.num_actions, data.episodes[0].actions.max()) == (5, 1)
    assert data.episodes[0].action_probabilities is None


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(UserError, match=f"{tmp_path}/nope does not exist"):
        open_dataset(tmp_path / "nope")
    with pytest.raises(UserError, match=f"{tmp_path} holds no run"):
        open_dataset(tmp_path)
    with pytest.raises(UserError, match="No dataset"):
        open_dataset([])
    write_toy(tmp_path, [toy_episode(0, 3), toy_episode(1, 3)], shard_steps=1)
    (tmp_path / "replay_logs/$store$_observation_ckpt.1.gz").unlink()
    with pytest.raises(UserError, match=rf"{tmp_path}/replay_logs/.*observation_ckpt\.1\.gz is missing"):
        open_dataset(tmp_path)


def test_a_run_that_lost_its_manifest_is_not_skipped(tmp_path):
    for seed in "12":
        write_toy(tmp_path / seed, [toy_episode(0, 3)])
    (tmp_path / "2/manifest.json").unlink()
    with pytest.raises(UserError, match=r"2/manifest\.json is missing"):
        open_dataset(tmp_path)


def test_runs_that_differ_are_not_mixed_silently(tmp_path):
    runs = [write_toy(tmp_path / name, [toy_episode(0, 3)], name=name) for name in ("left", "right")]
    with pytest.raises(UserError, match="game: left, not right"):
        open_dataset(runs)
    assert open_dataset(runs, allow_mixed=True).num_steps == 6
    runs.append(write_toy(tmp_path / "short", [toy_episode(0, 3)], stack_size=2))
    for allow_mixed in (False, True):
        with pytest.raises(UserError, match=r"stack_size: 4, not 2\)\. Name one at a time\.$"):
            open_dataset(runs[1:], allow_mixed=allow_mixed)


def test_a_dataset_that_is_still_being_written(tmp_path):
    with DatasetWriter(tmp_path, custom_environment("toy", (2,), 5), shard_steps=4) as writer:
        writer.add_episode(**toy_episode(0, 5))
        writer.add_episode(**toy_episode(1, 2))
        early = open_dataset(tmp_path)
    assert set(next(early.batches(seed=0)).state[:, 0, -1]) == {1}
    assert (early.num_steps, open_dataset(tmp_path).num_steps) == (5, 7)


def test_reading_writes_nothing_and_preload_needs_no_files(tmp_path):
    folder = write_toy(tmp_path / "run", [toy_episode(0, 20)])
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    data = open_dataset(folder, preload=True)
    expected = next(open_dataset(folder).batches(200, seed=0))
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))} == before
    shutil.rmtree(folder)
    np.testing.assert_equal(next(data.batches(200, seed=0)), expected)


def test_the_reader_keeps_no_files_open_and_loads_neither_jax_nor_gin(tmp_path):
    write_toy(tmp_path, [toy_episode(i, 2) for i in range(60)], shard_steps=1)
    script = (
        "import resource, sys, batch_rl; resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20));"
        "next(batch_rl.open_dataset(sys.argv[1]).batches(2000)); print({'jax', 'gin', 'ale_py'} & set(sys.modules))"
    )
    result = run([sys.executable, "-c", script, os.fspath(tmp_path)])
    assert result.stdout == "set()\n", result.stderr
