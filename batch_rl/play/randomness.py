"""The random streams that a run's seed feeds, and the numbers that each step of play takes from one."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batch_rl.envs.emulator import stuck_frames
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array


class Stream(enum.IntEnum):
    """The independent random streams of a run. Changing their numbers would change every run's results."""

    ACTING = 0
    SAMPLING = 1
    EVALUATION = 2
    FIRST_EPISODES = 3


def random_stream(seed: int, stream: Stream, iteration: int = 0) -> np.random.Generator:
    """Returns a stream's generator for one iteration. Each iteration starts afresh, so checkpoints store none."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, iteration)))


def reset_seeds(uniform: Array) -> Array:
    """Turns uniform draws in [0, 1) into integer seeds for resetting the emulators."""
    return (uniform * 2**53).astype(np.int64)


class RandomNumbers(NamedTuple):
    """One step's random numbers, with an entry for each emulator."""

    uniform: list[float]  # In [0, 1). It chooses the action from the policy's probabilities.
    stuck: list[int]  # For how many frames of the step the previous action sticks.
    seeds: list[int]  # For the next episode, should this one end. They decide its number of no-ops.


def random_numbers(
    spec: EnvironmentSpec, num_envs: int, rng: np.random.Generator, only: slice = slice(None)
) -> Iterator[RandomNumbers]:
    """Yields each step's numbers, for all `num_envs` emulators or for `only` some of them.

    It draws 256 steps at a time, since a numpy call per step would be slow.
    """
    while True:
        uniform, sticky, seeds = rng.random((256, 3, num_envs))[:, :, only].swapaxes(0, 1)
        columns = uniform, stuck_frames(spec, sticky), reset_seeds(seeds)
        yield from map(RandomNumbers, *(column.tolist() for column in columns))
