"""What training and evaluation share about playing: random streams, frame stacks and a step's draws."""

import enum
from typing import NamedTuple

import numpy as np

from batch_rl.agents._exploration import draw_actions
from batch_rl.dataset._files import Array
from batch_rl.dataset._manifest import EnvironmentSpec
from batch_rl.envs._emulator import stuck_frames
from batch_rl.envs._pool import Pool
from batch_rl.experiment._machine import usable_cores


class Stream(enum.IntEnum):
    """One seed feeds these independent streams. Their numbers are part of every run's bytes."""

    ACTING = 0
    SAMPLING = 1
    EVALUATION = 2
    FIRST_EPISODES = 3


def random_stream(seed: int, stream: Stream, iteration: int = 0) -> np.random.Generator:
    """Streams start afresh at each iteration, so a checkpoint needs to hold none of them."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, iteration)))


def reset_seeds(uniform: Array) -> Array:
    return (uniform * 2**53).astype(np.int64)


def count_workers(requested: int | None, spec: EnvironmentSpec, num_envs: int) -> int:
    """Emulator processes: one per core, unless there is one core or a step costs less than a message."""
    if requested is not None:
        return min(requested, num_envs)
    cores = usable_cores()
    if spec.kind != "atari" or cores == 1:
        return 0
    spare = cores if cores <= 4 else cores - cores // 4  # A large machine keeps cores for the sampler.
    return -(-num_envs // -(-num_envs // spare))  # The fewest that give the same emulators per worker.


class Move(NamedTuple):
    """Per emulator, all that chance decides in a step."""

    actions: Array
    probabilities: Array
    stuck: Array
    seeds: Array  # For the next episode, should this one end.


def draw_move(probabilities: Array, spec: EnvironmentSpec, rng: np.random.Generator) -> Move:
    action_draws, sticky_draws, seed_draws = rng.random((3, len(probabilities)))
    actions, chances = draw_actions(probabilities, action_draws)
    return Move(actions, chances, stuck_frames(spec, sticky_draws), reset_seeds(seed_draws))


class FrameStacks:
    """The current state of each of a pool's emulators, as (N, stack_size, *frame)."""

    def __init__(self, pool: Pool):
        spec = pool.spec
        self._pool = pool
        self.frames = np.zeros((pool.size, spec.stack_size, *spec.observation_shape), spec.observation_dtype)

    def advance(self, begun: dict[int, bytes]) -> None:
        """Takes in the pool's latest step, given the episodes that began in it."""
        self.frames = np.concatenate([self.frames[:, 1:], self._pool.frames[:, None]], axis=1)
        for emulator in begun:
            self.frames[emulator, :-1] = 0
            self.frames[emulator, -1] = self._pool.first_frames[emulator]
