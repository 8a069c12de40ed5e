"""Feeds the learner from the replay buffer, drawing each round's batches one round ahead."""

from typing import Any

import numpy as np

from batch_rl.agents._compute import Compute
from batch_rl.agents._learner import Learner
from batch_rl.agents._settings import Agent
from batch_rl.baselines._replay import Draw, PrioritizedReplay, Replay
from batch_rl.dataset._gather import Gather
from batch_rl.experiment._metrics import Stopwatch
from batch_rl.experiment._prefetch import Prefetcher


class Rounds:
    """The updates of one iteration. A round is the updates that fall due in one tick.

    The lag is fixed, never a race, and nothing is carried from one iteration to the next. So a checkpoint
    holds no batches in flight.
    """

    def __init__(
        self,
        agent: Agent,
        num_envs: int,
        learner: Learner,
        replay: Replay,
        prefetcher: Prefetcher,
        compute: Compute,
        rng: np.random.Generator,
    ):
        self._agent, self._num_envs = agent, num_envs
        self._learner, self._replay, self._prefetcher = learner, replay, prefetcher
        self._compute, self._rng = compute, rng
        self._ahead: tuple[Draw, Gather] | None = None
        self._unscored: tuple[Draw, list[Any]] | None = None  # Losses that are not yet priorities.
        self._slice = -(-agent.batch_size * num_envs // max(1, agent.update_period - num_envs))
        self.updates = 0

    def _due(self, tick: int) -> range:
        """The steps taken in this tick, counted from 1, after which an update falls due."""
        period = self._agent.update_period
        before = max(tick * self._num_envs, self._agent.min_replay_history)
        return range((before // period + 1) * period, (tick + 1) * self._num_envs + 1, period)

    def work(self, watch: Stopwatch) -> None:
        """Does the current tick's share of the learning, while the emulators step."""
        tick = self._replay.tick
        steps = self._due(tick)
        if not steps or not self._replay.span:
            if self._ahead:
                self._ahead[1].fill(self._slice)
                watch.lap("sampling")
            return
        draw, gather = self._ahead or self._draw(len(steps))
        batches = gather.result()
        self._score()
        next_tick = (steps[-1] + self._agent.update_period - 1) // self._num_envs
        self._ahead = self._draw(len(self._due(next_tick)))
        watch.lap("sampling")
        losses = self._learner.learn(batches, steps, draw.importance)
        self._unscored = draw, losses
        self.updates += len(steps)
        if not self._compute.accelerator:
            losses[-1].block_until_ready()  # Acting would wait for it anyway, and be charged the time.
        watch.lap("learning")

    def finish(self) -> None:
        self._score()

    def _draw(self, batches: int) -> tuple[Draw, Gather]:
        draw = self._replay.draw(self._rng, batches)
        return draw, self._prefetcher.gather(self._replay.picks(draw))

    def _score(self) -> None:
        if self._unscored and isinstance(self._replay, PrioritizedReplay):
            draw, losses = self._unscored
            self._replay.set_losses(draw, np.concatenate([self._compute.to_host(piece) for piece in losses]))
        self._unscored = None
