import threading

import numpy as np
import pytest
from helpers import toy_episode, write_toy

from batch_rl import open_dataset
from batch_rl.agents.settings import Agent
from batch_rl.replay.ahead import DrawAhead
from batch_rl.replay.fixed import FixedReplay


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


@pytest.fixture
def data(tmp_path):
    return open_dataset(write_toy(tmp_path, [toy_episode(0, 90)]))


def test_draws_run_one_ahead_losses_one_behind_and_nothing_outlasts_an_iteration(data):
    source, rng = Watched(data), np.random.default_rng(0)
    ahead = DrawAhead(source, 0)
    ahead.give_losses(ahead.take(rng, 1, 2), "a")
    ahead.give_losses(ahead.take(rng, 2, 3), "b")
    ahead.finish()
    assert ahead.take(rng, 4, 0).places == 4
    assert source.calls == ["draw 1 of 1", "draw 2 of 2", "a for 1", "draw 3 of 3", "b for 2", "draw 4 of 4"]


def test_threads_gather_the_same_batches_and_end_on_closing(data):
    before, results = threading.active_count(), []
    for cores in (0, 3):
        ahead, rng = DrawAhead(Watched(data), cores), np.random.default_rng(0)
        results.append([ahead.take(rng, 8, 8).gather.result() for _ in range(5)])
        assert (threading.active_count() > before) == bool(cores)
        ahead.close()
    np.testing.assert_equal(*results)
    assert threading.active_count() == before
