"""Plays a policy on emulators of its own, with a random stream of its own."""

import contextlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batch_rl.agents.policy import Memo, Policy, Weights
from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.envs.group import IDLE
from batch_rl.envs.pool import Pool
from batch_rl.system.arrays import Array
from batch_rl.system.machine import usable_cores
from batch_rl.training._acting import Chance, Draws, FrameStacks, count_workers, reset_seeds

SAME_TRAJECTORY = (
    "All evaluation episodes were the same trajectory, so they are one sample and not many. "
    "Vary them with sticky actions, no-op starts or a larger epsilon."
)


class Scores(NamedTuple):
    returns: list[float]
    lengths: list[int]
    distinct_trajectories: int

    @property
    def all_alike(self) -> bool:
        return len(self.returns) > 1 and self.distinct_trajectories == 1

    def summary(self) -> dict[str, Any]:
        return {
            "eval_return": float(np.mean(self.returns)),
            "eval_return_std": float(np.std(self.returns)),
            "eval_episodes": len(self.returns),
            "eval_steps": sum(self.lengths),
        }


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Starts episodes until it has played `steps` steps and started `episodes` episodes.

    Every episode that starts is played out and counted. Stopping at a step count would drop the long ones.
    """

    spec: EnvironmentSpec
    epsilon: float
    num_envs: int
    steps: int = 0
    episodes: int = 1
    noop_max: int = 0
    num_workers: int | None = None

    def play(
        self, policy: Policy, weights: Weights, rng: np.random.Generator, on_step: Callable[[int, int], None]
    ) -> Scores:
        """`on_step` receives the steps played and the episodes finished, and may raise to stop."""
        size = self.num_envs if self.steps else min(self.num_envs, self.episodes)
        workers = count_workers(self.num_workers, self.spec, size, policy.compute)
        seeds, chance = reset_seeds(rng.random(size)), Chance(self.spec, size, rng)
        first = -(-size // 2)
        # The halves take turns: the network acts for one while the other's emulators run.
        shares = [(slice(0, first), -(-workers // 2)), (slice(first, size), workers // 2)][:size]
        threads = max(1, usable_cores() // 2) if workers else None
        finished: list[_Episode] = []
        played, started = 0, size
        with contextlib.ExitStack() as stack:
            halves = [
                _Half(
                    stack.enter_context(Pool(self.spec, rows.stop - rows.start, count, self.noop_max)), rows
                )
                for rows, count in shares
            ]
            draws = chance.draw()
            for half in halves:
                half.reset(seeds)
                half.send(policy, weights, self.epsilon, threads, draws)
            while halves := [half for half in halves if half.playing]:
                played += sum(len(half.playing) for half in halves)
                draws = chance.draw()
                for half in halves:
                    for emulator, episode in half.receive():
                        finished.append(episode)
                        if played < self.steps or started < self.episodes:
                            started += 1
                        else:
                            half.playing.remove(emulator)
                    if half.playing:
                        half.send(policy, weights, self.epsilon, threads, draws)
                on_step(played, len(finished))
        return Scores(
            [e.score for e in finished], [e.length for e in finished], len({e.trace for e in finished})
        )


@dataclass
class _Episode:
    score: float = 0.0
    length: int = 0
    trace: int = 0  # A running checksum of its frames.


class _Half:
    """Some of an evaluation's emulators. `rows` says which."""

    def __init__(self, pool: Pool, rows: slice):
        self._pool, self._rows = pool, rows
        self._stacks, self._memo = FrameStacks(pool), Memo()
        self._episodes = [_Episode() for _ in range(pool.size)]
        self._probabilities = np.ones((pool.size, pool.spec.num_actions))
        self.playing = list(range(pool.size))

    def reset(self, seeds: Array) -> None:
        self._stacks.advance(self._pool.reset(seeds[self._rows]))

    def send(
        self, policy: Policy, weights: Weights, epsilon: float, threads: int | None, draws: Draws
    ) -> None:
        """Chooses actions, and starts a step."""
        playing, states = self.playing, self._stacks.frames
        # Powers of two, so that the last long episodes run cheaply and few shapes get compiled.
        size = min(len(states), 1 << (len(playing) - 1).bit_length())
        if len(playing) == len(states):
            self._probabilities[:] = policy.probabilities(weights, states, epsilon, threads, self._memo)
        else:
            chances = policy.probabilities(
                weights, states[np.resize(playing, size)], epsilon, threads, self._memo
            )
            self._probabilities[playing] = chances[: len(playing)]
        move = Draws(*(column[self._rows] for column in draws)).move(self._probabilities)
        actions = [IDLE] * len(states)
        for i in playing:
            actions[i] = move.actions[i]
        self._pool.send(actions, move.stuck, move.seeds)
        for i in playing:
            self._episodes[i].trace = zlib.crc32(states[i, -1:].data, self._episodes[i].trace)

    def receive(self) -> list[tuple[int, _Episode]]:
        """Finishes the step. Returns the episodes that have ended, each with its emulator."""
        begun = self._pool.receive()
        self._stacks.advance(begun)
        for i in self.playing:
            self._episodes[i].score += self._pool.rewards.item(i)
            self._episodes[i].length += 1
        ended = [(i, self._episodes[i]) for i in sorted(begun)]
        for i in begun:
            self._episodes[i] = _Episode()
        return ended
