import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from batch_rl import custom_environment
from batch_rl.agents._settings import Agent
from batch_rl.baselines._priorities import SumTree
from batch_rl.baselines._replay import Draw, PrioritizedReplay, Replay
from batch_rl.dataset._episode import EpisodeLog
from batch_rl.dataset._gather import Gather

SPEC = custom_environment("toy", (2,), 1000, observation_dtype=np.int16, stack_size=2)


def fill(replay, periods, ticks):
    """Emulator e ends an episode every periods[e] ticks. Its frame at tick t is [e, t], and its action t."""
    playing = {}
    for tick in range(ticks):
        for e, period in enumerate(periods):
            if tick % period == 0:
                playing[e] = EpisodeLog(SPEC, np.int16([e, tick]))
                replay.add(e, playing[e])
            playing[e].add_step(tick, 1.0, np.int16([e, tick + 1]), ended=(tick + 1) % period == 0)
        replay.tick += 1
        yield tick


@settings(max_examples=40)
@given(
    kind=st.sampled_from([Replay, PrioritizedReplay]),
    periods=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    window=st.integers(5, 30),
    horizon=st.integers(1, 4),
    ticks=st.integers(4, 90),
)
def test_exactly_the_window_is_sampled_unfinished_episodes_included(kind, periods, window, horizon, ticks):
    agent = Agent(replay_capacity=window * len(periods), update_horizon=horizon, batch_size=100)
    replay, rng = kind(agent, len(periods)), np.random.default_rng(0)
    for tick in fill(replay, periods, ticks):
        if tick % 7 == 6:
            replay.draw(rng, 1)
    batch = Gather(replay.picks(replay.draw(rng, 15)), horizon, 1.0).result()
    now, after = batch.frames[:, 1].tolist(), batch.frames[:, -1].tolist()
    assert set(map(tuple, now)) == {
        (e, t) for e in range(len(periods)) for t in range(max(0, ticks - window), ticks - horizon + 1)
    }
    for (e, tick), later, action, reward in zip(now, after, batch.action, batch.reward, strict=True):
        steps = min(horizon, periods[e] - tick % periods[e])
        assert (later, action, reward) == ([e, tick + steps], tick, steps)
    assert all(len(own) <= window / period + 2 for own, period in zip(replay._episodes, periods, strict=True))


def test_prioritised_distribution_and_importance_weights():
    replay, rng = PrioritizedReplay(Agent(replay_capacity=8, batch_size=32), 1), np.random.default_rng(0)
    steps = fill(replay, [100], 5)
    for _ in range(5):
        next(steps)
    replay.tick = 4
    replay.draw(rng, 1)
    replay.set_losses(Draw(np.zeros(4, int), np.arange(4), None), np.float32([1, 4, 16, 81]))
    replay.tick = 5  # A new step gets the highest priority so far.
    priorities = np.array([1, 2, 4, 9, 9])
    draw = replay.draw(rng, 200)
    counts = collections.Counter(draw.ticks.tolist())
    assert chisquare([counts[t] for t in range(5)], 6400 * priorities / 25).pvalue > 0.01
    assert draw.importance[:32] == pytest.approx(priorities[draw.ticks[:32]] ** -0.5)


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
