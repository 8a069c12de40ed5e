import collections

import numpy as np
import pytest
from helpers import Stage, toy_episode, write_toy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from batch_rl import custom_environment, open_dataset
from batch_rl.agents.settings import Agent
from batch_rl.replay.fixed import FixedReplay
from batch_rl.replay.prioritized import PrioritizedReplay, SumTree
from batch_rl.replay.uniform import UniformReplay
from batch_rl.runs.checkpoints import Checkpoint, CheckpointRecord
from batch_rl.runs.saved import Saved
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import Manifest

SPEC = custom_environment("toy", (2,), 1000, observation_dtype=np.int16, stack_size=2)


def fill(replay, periods, ticks, loses_a_life_at=None, reward_at=lambda tick: 1.0):
    """Emulator e ends an episode every periods[e] ticks. Its frame at tick t is [e, t], and its action t."""
    stage = Stage(replay, [EpisodeLog(SPEC, np.int16([e, 0]), emulator=e) for e in range(len(periods))])
    for tick in range(ticks):
        for e, period in enumerate(periods):
            ended = (tick + 1) % period == 0
            stage.playing[e].add_step(tick, reward_at(tick), np.int16([e, tick + 1]), ended=ended)
        ended = [e.emulator for e in stage.playing if e.ended]
        begun = [EpisodeLog(SPEC, np.int16([e, tick + 1]), emulator=e) for e in ended]
        stage.end_tick(begun, [0] if tick == loses_a_life_at else [])
        yield tick


@settings(max_examples=40)
@given(
    kind=st.sampled_from([UniformReplay, PrioritizedReplay]),
    periods=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    window=st.integers(5, 30),
    horizon=st.integers(1, 4),
    ticks=st.integers(4, 90),
)
def test_exactly_the_window_is_sampled_unfinished_episodes_included(kind, periods, window, horizon, ticks):
    agent = Agent(replay_capacity=window * len(periods), update_horizon=horizon, gamma=1.0, batch_size=100)
    replay, rng = kind(agent, len(periods)), np.random.default_rng(0)
    for tick in fill(replay, periods, ticks):
        if tick % 7 == 6:
            replay.draw(rng, 1)
    batch = replay.draw(rng, 15).gather.result()
    now, after = batch.frames[:, 1].tolist(), batch.frames[:, -1].tolist()
    assert set(map(tuple, now)) == {
        (e, t) for e in range(len(periods)) for t in range(max(0, ticks - window), ticks - horizon + 1)
    }
    for (e, tick), later, action, reward in zip(now, after, batch.action, batch.reward, strict=True):
        steps = min(horizon, periods[e] - tick % periods[e])
        assert (later, action, reward) == ([e, tick + steps], tick, steps)
    assert all(len(own) <= window / period + 2 for own, period in zip(replay._episodes, periods, strict=True))
    assert len(replay._table) <= 1.125 * window + 1


def test_the_horizon_halves_in_equal_times_until_it_is_the_last_one():
    agent = Agent(first_update_horizon=8, update_horizon=2, horizon_decay_period=80, gamma=1.0)
    replay, horizons = UniformReplay(agent, 2), {}
    for tick in fill(replay, [100, 100], 60):
        if replay.span:  # Each step's reward is 1.
            (horizons[2 * (tick + 1)],) = set(replay.draw(np.random.default_rng(0), 1).gather.result().reward)
    assert [horizons[step] for step in (16, 40, 80, 120)] == [6, 4, 2, 2]


@pytest.mark.parametrize(("gap", "horizon"), [(1, 2), (8, 4), (10, 5), (40, 6), (1000, 6)])
def test_the_horizon_stays_a_share_of_the_gap_between_the_newest_rewards(gap, horizon):
    horizons = {"first_update_horizon": 6, "update_horizon": 2, "horizon_decay_period": 1}
    replay = UniformReplay(Agent(**horizons, reward_gap_share=0.5, replay_capacity=160), 2)
    # The window has ticks 25 to 104, and the rewards are counted in ticks 60 to 99.
    for _ in fill(replay, [200, 200], 105, reward_at=lambda t: -3.0 * (t % gap == 0 or not 60 <= t < 100)):
        assert 2 <= replay.horizon <= 6
    frames = replay.draw(np.random.default_rng(0), 1).gather.result().frames
    assert set(frames[:, -1, 1] - frames[:, 1, 1]) == {horizon}


def test_a_lost_life_ends_the_return_and_not_the_frames():
    replay = UniformReplay(Agent(update_horizon=3, gamma=0.5, batch_size=200), 1)
    list(fill(replay, [100], 9, loses_a_life_at=4))
    batch = replay.draw(np.random.default_rng(0), 1).gather.result()
    ticks, rows = np.unique(batch.action, return_index=True)
    assert ticks.tolist() == list(range(7))
    assert batch.reward[rows].tolist() == [1.75, 1.75, 1.75, 1.5, 1, 1.75, 1.75]
    assert batch.terminal[rows].tolist() == [False, False, True, True, True, False, False]
    assert batch.frames[rows[5], :2].tolist() == [[0, 4], [0, 5]]


def give_losses(replay, draw, loss_of_tick):
    """An example's action is its tick."""
    replay.take_losses(draw, [np.float32(loss_of_tick)[draw.gather.result().action]])


def assert_drawn_in_proportion(replay, priorities):
    draw = replay.draw(np.random.default_rng(1), 200)
    ticks, priorities = draw.gather.result().action, np.array(priorities)
    counts, possible = np.bincount(ticks, minlength=len(priorities)), priorities > 0
    assert not counts[~possible].any()
    assert chisquare(counts[possible], 6400 * priorities[possible] / priorities.sum()).pvalue > 0.01
    weights = priorities[ticks].reshape(200, 32) ** -0.5
    assert draw.importance == pytest.approx((weights / weights.max(axis=1, keepdims=True)).ravel())


@pytest.mark.parametrize(
    ("cap", "losses", "priorities"),
    [
        (None, [4, 9, 16, 81], [2, 3, 4, 9, 9]),
        (3.5, [4, 9, 16, 81], [2, 3, 3.5, 3.5, 3.5]),
        (0.5, [0.01, 0.04, 0.09, 0.16], [0.1, 0.2, 0.3, 0.4, 0.5]),
    ],
)
def test_priorities_are_capped_roots_of_losses_and_a_new_step_gets_the_highest(cap, losses, priorities):
    replay = PrioritizedReplay(Agent(replay_capacity=8, batch_size=32, max_priority=cap), 1)
    steps = fill(replay, [100], 5)
    for _ in range(4):
        next(steps)
    give_losses(replay, replay.draw(np.random.default_rng(0), 1), losses)
    next(steps)
    assert_drawn_in_proportion(replay, priorities)


def test_a_restored_replay_gives_a_new_step_the_highest_priority_yet_seen():
    agent, episode = Agent(replay_capacity=8, batch_size=32), EpisodeLog(SPEC, np.int16([0, 0]))
    first, restored = PrioritizedReplay(agent, 1), PrioritizedReplay(agent, 1)
    stage = Stage(first, [episode])
    for tick in range(2):
        episode.add_step(tick, 1.0, np.int16([0, tick + 1]))
        stage.end_tick()
    for losses in ([4, 81], [4, 9]):
        give_losses(first, first.draw(np.random.default_rng(0), 1), losses)
    record = CheckpointRecord(platform=None, metrics={}, tick=2)
    checkpoint = Checkpoint(
        record, Saved(None, first.arrays()), None, Manifest(environment=SPEC, agent="dqn")
    )
    restored.restore(checkpoint, [episode])
    stage = Stage(restored, [episode])
    episode.add_step(2, 1.0, np.int16([0, 3]))
    stage.end_tick()
    assert_drawn_in_proportion(restored, [2, 3, 9])


def test_a_late_loss_of_an_expired_step_does_not_reach_the_step_in_its_place():
    replay, rng = PrioritizedReplay(Agent(replay_capacity=4, batch_size=32), 1), np.random.default_rng(0)
    steps = fill(replay, [100], 5)
    for _ in range(4):
        next(steps)
    early = replay.draw(rng, 1)
    next(steps)
    replay.draw(rng, 1)
    give_losses(replay, early, [400, 4, np.nan, 9])
    assert_drawn_in_proportion(replay, [0, 2, 1, 3, 1])


def test_fixed_replay_draws_every_step_alike_with_the_agents_horizon(tmp_path):
    data = open_dataset(write_toy(tmp_path, [toy_episode(0, 2, [1, 2]), toy_episode(1, 3, [4, 8, 16])]))
    replay = FixedReplay(Agent(batch_size=50, update_horizon=2, gamma=0.5), data)
    counts = collections.Counter(replay.draw(np.random.default_rng(0), 20).gather.result().reward.tolist())
    assert sorted(counts) == [2, 8, 16] and counts.total() == 1000
    assert chisquare([counts[2], counts[8], counts[16]], [400, 200, 400]).pvalue > 0.01


@settings(max_examples=30)
@given(size=st.sampled_from([1, 31, 32, 33, 1024, 1025, 40_000]), seed=st.integers(0, 99))
def test_the_sum_tree_is_a_search_of_the_cumulative_sum(size, seed):
    rng, tree = np.random.default_rng(seed), SumTree(size)
    for _ in range(3):
        tree.set(rng.integers(size, size=size // 2 + 1), float(rng.integers(1, 9)))
    shares = np.array([0, *rng.random(50), 1 - 2**-53])
    cumulative = tree.leaves.cumsum()
    expected = np.searchsorted(
        cumulative, np.minimum(shares * cumulative[-1], cumulative[-1] - 0.5), side="right"
    )
    np.testing.assert_array_equal(tree.find(shares), expected)
