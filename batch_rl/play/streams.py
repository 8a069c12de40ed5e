"""The random streams that a run's seed feeds."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """The independent random streams of a run. Changing their numbers would change every run's results."""

    ACTING = 0
    SAMPLING = 1
    EVALUATION = 2
    FIRST_EPISODES = 3


def random_stream(seed: int, stream: Stream, iteration: int = 0) -> np.random.Generator:
    """Returns a stream's generator for one iteration. Each iteration starts afresh, so checkpoints store none."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, iteration)))
