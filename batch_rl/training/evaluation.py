"""Plays a policy on emulators of its own, with a random stream of its own."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batch_rl.agents.policy import Policy, Weights
from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.envs.group import IDLE
from batch_rl.envs.pool import Pool
from batch_rl.training._acting import Chance, FrameStacks, count_workers, reset_seeds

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
        with Pool(self.spec, size, workers, self.noop_max) as pool:
            stacks = FrameStacks(pool)
            stacks.advance(pool.reset(reset_seeds(rng.random(size))))
            chance = Chance(self.spec, size, rng)
            playing = np.ones(size, np.bool_)
            returns, lengths = np.zeros(size), np.zeros(size, np.int64)
            traces = [0] * size  # Running checksums of each episode's frames.
            finished: list[tuple[float, int, int]] = []
            played, started = 0, size
            probabilities = np.ones((size, self.spec.num_actions))
            while len(active := np.flatnonzero(playing)):
                # Powers of two, so that the last long episodes run cheaply and few shapes get compiled.
                rows = np.resize(active, min(size, 1 << (len(active) - 1).bit_length()))
                chances = policy.probabilities(weights, stacks.frames[rows], self.epsilon)
                probabilities[active] = chances[: len(active)]
                move = chance.move(probabilities)
                pool.send(np.where(playing, move.actions, IDLE), move.stuck, move.seeds)
                for i in active.tolist():
                    traces[i] = zlib.crc32(stacks.frames[i, -1:].data, traces[i])
                begun = pool.receive()
                stacks.advance(begun)
                returns[active] += pool.rewards[active]
                lengths[active] += 1
                played += len(active)
                for i in sorted(begun):
                    finished.append((returns.item(i), lengths.item(i), traces[i]))
                    returns[i] = lengths[i] = traces[i] = 0
                    playing[i] = played < self.steps or started < self.episodes
                    started += playing.item(i)
                on_step(played, len(finished))
        return Scores([e[0] for e in finished], [e[1] for e in finished], len({e[2] for e in finished}))
