import threading

import numpy as np
import pytest
from helpers import toy_episode, write_toy

from batch_rl import open_dataset
from batch_rl.agents.compute import Compute
from batch_rl.agents.settings import Agent
from batch_rl.replay.fixed import FixedReplay
from batch_rl.training._rounds import Rounds


class Watched(FixedReplay):
    """Numbers its draws, and notes each call."""

    def __init__(self, data):
        super().__init__(Agent(batch_size=2), data)
        self.calls, self._draws = [], 0

    def draw(self, rng, batches):
        self._draws += 1
        self.calls.append(f"draw {self._draws} of {batches}")
        return super().draw(rng, batches)._replace(places=self._draws)

    def take_losses(self, draw, losses):
        self.calls.append(f"{losses} for {draw.places}")


class Learner:
    """Keeps the batches, and gives the steps at which they fell due as their losses."""

    def __init__(self):
        self.batches = []

    def learn(self, batches, due, importance, lookup):
        self.batches.append(batches)
        return due

    def take_metrics(self):
        return {}


@pytest.fixture
def data(tmp_path):
    return open_dataset(write_toy(tmp_path, [toy_episode(0, 90)]))


def test_draws_run_one_ahead_losses_one_behind_and_nothing_outlasts_an_iteration(data):
    source, rng = Watched(data), np.random.default_rng(0)
    rounds = Rounds(Learner(), source, Compute("accelerator"), busy_cores=1000)
    rounds.learn(rounds.sample(rng, 1, 2), "a")
    rounds.learn(rounds.sample(rng, 2, 3), "bc")
    assert rounds.finish() == {"updates": 3}
    assert rounds.sample(rng, 4, 0).places == 4
    assert source.calls == ["draw 1 of 1", "draw 2 of 2", "a for 1", "draw 3 of 3", "bc for 2", "draw 4 of 4"]


def test_threads_gather_the_same_batches_and_end_on_closing(data, monkeypatch):
    monkeypatch.setattr("batch_rl.training._rounds.usable_cores", lambda: 4)
    before, results = threading.active_count(), []
    for busy in (4, 1):
        learner, rng = Learner(), np.random.default_rng(0)
        rounds = Rounds(learner, Watched(data), Compute("accelerator"), busy)
        for _ in range(5):
            rounds.learn(rounds.sample(rng, 8, 8), range(8))
        results.append(learner.batches)
        assert (threading.active_count() > before) == (busy == 1)
        rounds.close()
    np.testing.assert_equal(*results)
    assert threading.active_count() == before
