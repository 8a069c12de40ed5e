"""What training and evaluation share about playing: worker processes, a step's random draws and frame stacks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batch_rl.agents.exploration import draw_actions
from batch_rl.envs.emulator import stuck_frames
from batch_rl.envs.pool import Pool
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array, aligned_empty
from batch_rl.system.machine import usable_cores


def reset_seeds(uniform: Array) -> Array:
    """Turns uniform draws in [0, 1) into integer seeds for resetting the emulators."""
    return (uniform * 2**53).astype(np.int64)


def count_workers(requested: int | None, spec: EnvironmentSpec, num_envs: int, accelerator: bool) -> int:
    """Returns how many worker processes should run the emulators. With 0, they run in this process.

    Unless a number is `requested`, there is up to one per core. There are none on a single core, or for a Gymnasium
    environment, whose step usually costs less than a message to another process.
    """
    if requested is not None:
        return min(requested, num_envs)
    cores = usable_cores()
    # On a CPU, a lone emulator leaves the other cores to the learner.
    if spec.kind != "atari" or cores == 1 or (num_envs == 1 and not accelerator):
        return 0
    spare = cores if cores <= 4 else cores - cores // 4  # A large machine keeps cores for the sampler.
    return -(-num_envs // -(-num_envs // spare))  # The fewest that give the same emulators per worker.


class Move(NamedTuple):
    """The outcome of one step's random choices, with an entry for each emulator."""

    actions: list[int]
    probabilities: list[float]  # Of the chosen actions.
    stuck: Array  # For how many frames of the step the previous action sticks.
    seeds: Array  # For the next episode, should this one end.


class Draws(NamedTuple):
    """One step's random numbers, with an entry for each emulator. `stuck` and `seeds` are as in `Move`."""

    uniform: Array  # Chooses the action.
    stuck: Array
    seeds: Array

    @property
    def network_seed(self) -> int:
        """The seed of the network's random streams. JAX hashes it, so reusing an episode's seed is harmless."""
        return int(self.seeds[0])

    def move(self, probabilities: Array) -> Move:
        return Move(*draw_actions(probabilities, self.uniform), self.stuck, self.seeds)


class Chance:
    """Supplies each step's `Draws`. It generates 256 steps at a time, since a numpy call per step would be slow."""

    def __init__(self, spec: EnvironmentSpec, num_envs: int, rng: np.random.Generator):
        def draws() -> Iterator[tuple[Array, Array, Array]]:
            while True:
                actions, sticky, seeds = rng.random((256, 3, num_envs)).swapaxes(0, 1)
                yield from zip(actions, stuck_frames(spec, sticky), reset_seeds(seeds), strict=True)

        self._draws = draws()

    def draw(self) -> Draws:
        return Draws(*next(self._draws))


class FrameStacks:
    """The current state of each of a pool's emulators, as (N, stack_size, *frame)."""

    def __init__(self, pool: Pool):
        spec = pool.spec
        self._pool = pool
        shape = (pool.size, spec.stack_size, *spec.observation_shape)
        self.frames, self._spare = (aligned_empty(shape, spec.observation_dtype) for _ in range(2))
        self.frames[:] = 0

    def advance(self, begun: dict[int, bytes]) -> None:
        """Takes in the pool's latest step, given the episodes that began in it."""
        self._spare[:, :-1], self._spare[:, -1] = self.frames[:, 1:], self._pool.frames
        self.frames, self._spare = self._spare, self.frames
        for emulator in begun:
            self.frames[emulator, :-1] = 0
            self.frames[emulator, -1] = self._pool.first_frames[emulator]
