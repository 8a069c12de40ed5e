"""Minari, PyTorch and d3rlpy, each with the real package."""

import sys

import numpy as np
import pytest
from helpers import cli, run_with, toy_episode, write_games, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.interop.d3rlpy import to_episodes


@pytest.mark.slow
def test_minari_loads_an_export_without_loss(full_size_run, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari", reason="needs the minari extra")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    cli("export", full_size_run, tmp_path / "breakout-v0", "--format=minari")
    theirs, ours = minari.load_dataset("breakout-v0"), open_dataset(full_size_run)
    assert theirs.total_steps == ours.num_steps
    for loaded, episode in zip(theirs, ours.episodes, strict=True):
        np.testing.assert_array_equal(loaded.observations, episode.observations)
        np.testing.assert_array_equal(
            [loaded.actions, loaded.rewards], [episode.actions, episode.raw_rewards]
        )
        np.testing.assert_array_equal(loaded.infos["action_probability"][1:], episode.action_probabilities)
        assert (loaded.truncations.sum(), loaded.terminations.sum()) == (
            episode.truncated,
            not episode.truncated,
        )
    env = theirs.recover_environment()
    assert (env.observation_space, env.action_space) == (theirs.observation_space, theirs.action_space)
    np.testing.assert_array_equal(env.reset(seed=0)[0], ours.episodes[0].observations[0])
    assert [env.step(0)[3] for _ in range(180)] == [False] * 179 + [True]  # The run's time limit.


def test_a_missing_extra_gets_its_install_command(full_size_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(UserError, match=r"pip install 'batch_rl\[minari\]'"):
        cli("export", full_size_run, tmp_path / "out-v0", "--format=minari")
    assert not list(tmp_path.iterdir())


LOADER = """
import json, sys, torch, batch_rl
from batch_rl.interop.torch import SequenceDataset, TransitionDataset
data = batch_rl.open_dataset(sys.argv[1])
next(data.batches(200))  # Fills caches that a spawned worker must not be sent.
def load(dataset, context):
    return list(torch.utils.data.DataLoader(dataset, 8, shuffle=True, num_workers=2, multiprocessing_context=context))
transitions, windows = load(TransitionDataset(data), "spawn"), load(SequenceDataset(data, 3), "fork")
print(json.dumps([
    sorted(torch.cat([batch.state[..., -1] for batch in transitions]).tolist()),
    sum(int(batch.terminal.sum()) for batch in transitions),
    sum(int(batch.mask.sum()) for batch in windows),
]))
"""


@pytest.mark.slow
def test_a_multi_worker_data_loader_gives_each_step_once(tmp_path):
    write_toy(tmp_path, [toy_episode(0, 20), toy_episode(1, 30)])
    steps, terminals, window_steps = run_with("torch", LOADER, tmp_path)
    assert steps == [[1, t] for t in range(1, 21)] + [[2, t] for t in range(1, 31)]
    assert (terminals, window_steps) == (2, 3 * 50 - 2 * 3)


GAMES = """
import json, sys, torch, batch_rl
from batch_rl.interop.torch import GameSampler, SequenceDataset, TransitionDataset
games, Loader = batch_rl.open_games(sys.argv[1]), torch.utils.data.DataLoader
batches = list(Loader(TransitionDataset(games), 64, num_workers=1, multiprocessing_context="spawn"))
(windows,) = Loader(SequenceDataset(games, 3), 50, sampler=GameSampler(games, 50, weights=[0, 1, 0], seed=0))
colour = next(iter(Loader(TransitionDataset(batch_rl.open_dataset(sys.argv[2])), 2)))
print(json.dumps([
    len(torch.cat([batch.state[:, 0, :3, -1] for batch in batches]).unique(dim=0)),
    torch.cat([batch.game for batch in batches]).bincount().tolist(),
    [windows.game.unique().tolist(), windows.action.unique().tolist()],
    colour.state.shape,
    windows.raw_reward.equal(windows.mask.float()),
]))
"""


@pytest.mark.slow
def test_data_loaders_take_many_games_and_colour(atari_run, tmp_path):
    cli("derive", atari_run, tmp_path / "colour", "--color", "--subset=shards:0")
    found = run_with("torch", GAMES, write_games(tmp_path / "games"), tmp_path / "colour")
    assert found == [300, [60, 60, 180], [[1], [0, 2, 3, 4]], [2, 24, 24, 3, 4], True]


RANKS = """
import json, pickle, sys, torch, batch_rl
from batch_rl.interop.torch import GameSampler
games = batch_rl.open_games(sys.argv[1])
sampler = GameSampler(games, 40, seed=0)
sent, results = pickle.dumps(sampler), torch.multiprocessing.get_context("fork").SimpleQueue()
def on_rank(rank):
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    results.put((rank, list(pickle.loads(sent))))
    torch.distributed.barrier()
torch.multiprocessing.start_processes(on_rank, nprocs=2, start_method="fork")
ranks = [draws for _, draws in sorted([results.get(), results.get()])]
epochs = [list(sampler), list(sampler)]
sampler.set_epoch(1)
print(json.dumps([ranks, epochs, list(sampler), list(GameSampler(games, 40, seed=0, rank=1))]))
"""


@pytest.mark.slow
def test_the_game_sampler_draws_other_steps_on_each_rank_and_in_each_epoch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks, epochs, again, named = run_with(
        "torch", RANKS, write_games(tmp_path / "games"), tmp_path / "group"
    )
    assert len({tuple(draws) for draws in (*ranks, epochs[1])}) == 3 and len(ranks[1]) == 40
    assert (ranks[0], ranks[1], again) == (epochs[0], named, epochs[1])


D3RLPY = """
import json, sys, d3rlpy, batch_rl, numpy as np
from batch_rl.interop.d3rlpy import to_episodes
data = batch_rl.open_dataset(sys.argv[1])
picker = d3rlpy.dataset.FrameStackTransitionPicker(4)
episodes = to_episodes(data)
buffer = d3rlpy.dataset.create_infinite_replay_buffer(episodes, transition_picker=picker)
transition = picker(episodes[0], 9)
assert np.array_equal(transition.observation, data.episodes[0].observations[6:10])
assert transition.action == data.episodes[0].actions[9]
env = batch_rl.make_env(batch_rl.atari_environment("Pong", max_episode_steps=130), channels_first=True)
agent = d3rlpy.algos.DQNConfig(observation_scaler=d3rlpy.preprocessing.PixelObservationScaler()).create()
agent.build_with_env(env)
print(json.dumps([
    [buffer.transition_count, buffer.sample_transition_batch(5).observations.shape, agent.observation_shape],
    d3rlpy.metrics.EnvironmentEvaluator(env, n_trials=1)(agent, None),
]))
"""


@pytest.mark.slow
def test_d3rlpy_takes_the_episodes_and_evaluates_in_our_environment(full_size_run):
    sizes, score = run_with("d3rlpy", D3RLPY, full_size_run)
    assert sizes == [open_dataset(full_size_run).num_steps, [5, 4, 84, 84], [4, 84, 84]]
    assert -3 <= score < 0  # An untrained agent loses a point every 35 steps or so.


def test_more_frames_than_d3rlpy_could_keep_are_refused(tmp_path, monkeypatch):
    data = open_dataset(write_toy(tmp_path, [toy_episode(0, 99)]))
    monkeypatch.setattr(
        "batch_rl.interop.d3rlpy.usable_memory", lambda: data.episodes[0].observations.nbytes / 10
    )
    with pytest.raises(UserError, match=r"data\.subset\('5%'\)"):
        to_episodes(data)
