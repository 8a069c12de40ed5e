"""Evaluates a policy, on emulators and a random stream that are separate from those of training."""

import copy
import zlib
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batch_rl.agents.policy import Memo, Policy, Weights
from batch_rl.envs.group import IDLE
from batch_rl.envs.pool import Pool
from batch_rl.play._tally import Played, Tally
from batch_rl.play.driver import Chance, Draws, FrameStacks, count_workers, reset_seeds
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.machine import usable_cores

_REPORT_SECONDS = 0.05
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
    num_workers: int | None = None

    def play(
        self, policy: Policy, weights: Weights, rng: np.random.Generator, on_step: Callable[[int, int], None]
    ) -> Scores:
        """Plays the evaluation with these weights, and returns each episode's return and length.

        `on_step` is called now and then with the numbers of steps and episodes played. It may raise to stop the
        play.
        """
        size = self.num_envs if self.steps else min(self.num_envs, self.episodes)
        workers = count_workers(self.num_workers, self.spec, size, policy.compute.accelerator)
        seeds, first = reset_seeds(rng.random(size)), -(-size // 2)
        # Each half has a thread, so that the network acts for one while the other's emulators run.
        # A user's environment or exploration stays on the calling thread.
        halves = size > 1 and self.spec.kind == "atari" and policy.explores_plainly
        groups = [range(first), range(first, size)] if halves else [range(size)]
        threads = max(1, usable_cores() // len(groups))
        tally = Tally(groups, self.steps, self.episodes)

        def report() -> None:
            on_step(tally.played, len(tally.finished))

        def play_group(group: int, workers: int, after_step: Callable[[], None] = lambda: None) -> None:
            # Each group draws every emulator's numbers, and uses its own.
            rows, chance = groups[group], Chance(self.spec, size, copy.deepcopy(rng))
            with Pool(self.spec, len(rows), workers) as pool:
                player = _Player(pool, rows, seeds)
                while player.playing and not tally.abandoned:
                    ended = player.step(policy, weights, self.epsilon, threads, chance.draw())
                    for emulator in tally.step(group, ended):
                        player.playing.remove(emulator - rows.start)
                    after_step()

        if halves:
            with ThreadPoolExecutor(2) as executor:
                try:
                    running = {
                        executor.submit(play_group, half, (workers + 1 - half) // 2) for half in (0, 1)
                    }
                    while running:
                        done, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
                        for future in done:
                            future.result()
                        report()
                finally:
                    tally.abandon()
        else:
            play_group(0, workers, report)
        finished = tally.finished
        return Scores(
            [e.score for e in finished], [e.length for e in finished], len({e.trace for e in finished})
        )


class _Player:
    """Plays one group of an evaluation's emulators. `rows` gives their numbers in the whole evaluation."""

    def __init__(self, pool: Pool, rows: range, seeds: Array):
        self._pool, self._rows = pool, slice(rows.start, rows.stop)
        self._stacks, self._memo = FrameStacks(pool), Memo()
        self._episodes = [Played() for _ in rows]
        self._probabilities = np.ones((pool.size, pool.spec.num_actions))
        self.playing = list(range(pool.size))  # The emulators still playing, by their numbers in the pool.
        self._stacks.advance(pool.reset(seeds[self._rows]))

    def step(
        self, policy: Policy, weights: Weights, epsilon: float, threads: int, draws: Draws
    ) -> dict[int, Played]:
        """Takes one step. Returns the episodes that it ended, keyed by their emulators' numbers in the evaluation."""
        pool, playing, episodes, states = self._pool, self.playing, self._episodes, self._stacks.frames
        if len(playing) < pool.size:
            # The batch shrinks in powers of two, so the last long episodes run cheaply and few shapes compile.
            states = states[np.resize(playing, min(pool.size, 1 << (len(playing) - 1).bit_length()))]
        draws = Draws(*(column[self._rows] for column in draws))
        found = policy.probabilities(weights, states, epsilon, threads, self._memo, draws.network_seed)
        self._probabilities[playing] = found[: len(playing)]
        move = draws.move(self._probabilities)
        actions = [IDLE] * pool.size
        for i in playing:
            actions[i] = move.actions[i]
            episodes[i].trace = zlib.crc32(self._stacks.frames[i, -1:].data, episodes[i].trace)
        pool.send(actions, move.stuck, move.seeds)
        begun = pool.receive()
        self._stacks.advance(begun)
        for i in playing:
            episodes[i].score += pool.rewards.item(i)
            episodes[i].length += 1
        ended = {self._rows.start + i: episodes[i] for i in sorted(begun)}
        for i in begun:
            episodes[i] = Played()
        return ended
