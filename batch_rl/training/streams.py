"""The random streams that a run's seed feeds."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """One seed feeds these independent streams. Their numbers are part of every run's bytes."""

    ACTING = 0
    SAMPLING = 1
    EVALUATION = 2
    FIRST_EPISODES = 3


def random_stream(seed: int, stream: Stream, iteration: int = 0) -> np.random.Generator:
    """Streams start afresh at each iteration, so a checkpoint needs to hold none of them."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, iteration)))
