"""Feeds the learner from the replay buffer, drawing each round's batches one round ahead."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from batch_rl.agents._compute import Compute
from batch_rl.agents._learner import Learner
from batch_rl.agents._settings import Agent
from batch_rl.agents._update import Prepared
from batch_rl.baselines._replay import Draw, PrioritizedReplay, Replay
from batch_rl.dataset._gather import Gather
from batch_rl.experiment._machine import usable_cores
from batch_rl.experiment._metrics import Stopwatch
from batch_rl.experiment._prefetch import Prefetcher


class _Round(NamedTuple):
    draw: Draw
    gather: Gather


class Rounds:
    """A round is the updates that fall due in one tick.

    The lag is fixed, never a race, and nothing is carried from one iteration to the next. So a checkpoint
    holds no batches in flight.
    """

    def __init__(
        self, agent: Agent, num_envs: int, workers: int, learner: Learner, replay: Replay, compute: Compute
    ):
        self._agent, self._num_envs = agent, num_envs
        self._learner, self._replay, self._compute = learner, replay, compute
        self._prefetcher = Prefetcher(agent, compute, busy_cores=1 + workers)
        self._slice = -(-agent.batch_size * num_envs // max(1, agent.update_period - num_envs))
        # The weights stand still between two updates. So while the agent acts, half of the cores can already
        # run the next update's forward passes, with exactly the result that waiting would give.
        cores = usable_cores()
        overlap = compute.path == "sparse" and cores > 1 and num_envs < agent.update_period
        self._preparer = ThreadPoolExecutor(1) if overlap else None
        self._preparing_threads = cores - cores // 2
        self.acting_threads = cores // 2 if overlap else None

    def begin(self, rng: np.random.Generator) -> None:
        """Starts an iteration."""
        self._rng = rng
        self._ahead: _Round | None = None
        self._prepared: Future[Prepared] | None = None
        self._unscored: tuple[Draw, list[jax.Array]] | None = None  # Losses that are not yet priorities.
        self.updates = 0

    def _due(self, tick: int) -> range:
        """The steps taken in this tick, counted from 1, after which an update falls due."""
        period = self._agent.update_period
        before = max(tick * self._num_envs, self._agent.min_replay_history)
        return range((before // period + 1) * period, (tick + 1) * self._num_envs + 1, period)

    def work(self, watch: Stopwatch) -> None:
        """Does the current tick's share of the learning, while the emulators step."""
        steps = self._due(self._replay.tick)
        if not steps or not self._replay.span:
            if self._ahead:
                self._ahead.gather.fill(self._slice)
                watch.lap("sampling")
            return
        current = self._ahead or self._draw(len(steps))
        batches = current.gather.result()
        self._score()
        next_tick = (steps[-1] + self._agent.update_period - 1) // self._num_envs
        self._ahead = ahead = self._draw(len(self._due(next_tick)))
        if self._preparer:
            ahead.gather.start(self._preparer, 1)
            ahead.gather.result()
        watch.lap("sampling")
        if self._prepared:
            losses = [self._learner.apply(self._prepared.result(), steps[0])]
        else:
            losses = self._learner.learn(batches, steps, current.draw.importance)
        self._unscored = current.draw, losses
        self.updates += len(steps)
        if not self._compute.accelerator:
            self._learner.wait()  # Acting would wait for the update anyway, and be charged the time.
        if self._preparer:
            self._prepared = self._preparer.submit(self._prepare, ahead)
        watch.lap("learning")

    def finish(self) -> None:
        """Ends an iteration. The round that was drawn ahead is dropped."""
        if self._prepared:
            self._prepared.result()
        self._score()

    def close(self) -> None:
        self._prefetcher.close()
        if self._preparer:
            self._preparer.shutdown()

    def _draw(self, batches: int) -> _Round:
        draw = self._replay.draw(self._rng, batches)
        return _Round(draw, self._prefetcher.gather(self._replay.picks(draw)))

    def _prepare(self, ahead: _Round) -> Prepared:
        prepared = self._learner.prepare(
            ahead.gather.result(), ahead.draw.importance, self._preparing_threads
        )
        prepared.metrics.block_until_ready()
        return prepared

    def _score(self) -> None:
        if self._unscored and isinstance(self._replay, PrioritizedReplay):
            draw, losses = self._unscored
            self._replay.set_losses(draw, np.concatenate(jax.device_get(losses)))
        self._unscored = None
