"""The listener that only keeps the score, and the scores of random play. Neither needs JAX."""

import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from batch_rl.envs.board import Board, Report
from batch_rl.envs.emulator import stuck_frames
from batch_rl.envs.pool import Pool
from batch_rl.play.driver import Choice, Driver, Observation, Quota, Start
from batch_rl.play.randomness import RandomNumbers
from batch_rl.storage.manifest import EnvironmentSpec


@dataclass
class Played:
    trace: int  # A running checksum of the frames that the policy acted on.
    score: float = 0.0
    length: int = 0
    last_tick: int = 0


class Tally:
    def __init__(self) -> None:
        self._playing: dict[int, Played] = {}
        self._ticks = 0
        self.finished: list[Played] = []  # Ordered by the tick at which they ended, and then by emulator.

    def begin(self, board: Board, start: Start) -> None:
        self._playing[start.emulator] = Played(zlib.crc32(board.frames[board.tick][start.emulator].tobytes()))

    def add(self, board: Board, report: Report, resting: Collection[int]) -> None:
        self._ticks += 1
        rewards, frames = board.slots[board.tick]["raw_reward"].tolist(), board.frames[board.tick]
        for i, episode in self._playing.items():
            if i in resting:
                continue
            episode.score += rewards[i]
            episode.length += 1
            if i in report.starts:
                episode.last_tick = self._ticks
                self.finished.append(episode)
            else:
                episode.trace = zlib.crc32(frames[i : i + 1].data, episode.trace)


def random_returns(spec: EnvironmentSpec, steps: int, episodes: int) -> list[float]:
    """Returns the scores of random play on one emulator, for at least so many steps and episodes.

    They are the same at every call: the generator has a fixed seed, and each episode's seed is its number.
    """
    rng, tally = np.random.default_rng(0), Tally()

    def randomness() -> Iterator[RandomNumbers]:
        while True:
            uniform = rng.random(1)
            yield RandomNumbers(
                uniform.tolist(), stuck_frames(spec, uniform).tolist(), [len(tally.finished) + 1]
            )

    def at_random(observation: Observation, numbers: RandomNumbers) -> Choice:
        return [int(rng.integers(spec.num_actions))], [1 / spec.num_actions]

    driver = Driver(Pool(spec, 1), at_random, tally)
    driver.reset(np.array([0]))
    for _ in driver.play(randomness(), Quota(1, steps, episodes).must_rest):
        pass
    return [episode.score for episode in tally.finished]
