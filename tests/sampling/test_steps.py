"""Looking steps up, in native code and in plain code."""

import numpy as np
from helpers import toy_episode, write_toy

from batch_rl import open_dataset
from batch_rl.dataset.reader import step_index
from batch_rl.storage.episode import TERMINAL, TRUNCATED


def test_a_step_counts_on_into_later_episodes_and_a_read_stops_at_its_own_end(tmp_path, each_build):
    # The first shard's rewards are kept as bytes, and the second's as floats.
    episodes = [
        toy_episode(0, 1, [-3]),
        toy_episode(1, 3, [4, 5, 6], truncated=True),
        toy_episode(2, 1, [0.5]),
    ]
    reader = step_index(open_dataset(write_toy(tmp_path, episodes, shard_steps=4))).shards.steps
    shards, first_episodes, offsets = np.array([[0, 0, 0, 1], [0, 0, 1, 0], [0, 1, 2, 0]])
    for _ in range(2):  # The second time, it has the tables already.
        episode, step, steps = reader.read(shards, first_episodes, offsets, 2)
        assert (episode.tolist(), step.tolist()) == ([0, 1, 1, 0], [0, 0, 2, 0])
        assert steps.tolist() == [
            [(0, -3, TERMINAL), (0, 0, 0)],
            [(1, 4, 0), (2, 5, 0)],
            [(0, 6, TRUNCATED), (0, 0, 0)],
            [(2, 0.5, TERMINAL), (0, 0, 0)],
        ]
    assert reader.read(shards, first_episodes, offsets, 10**12)[2].shape == (4, 3)
