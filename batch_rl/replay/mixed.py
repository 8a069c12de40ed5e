"""Mixed replay: each batch is drawn partly from fixed data, and partly from the run's own steps."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Executor

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.dataset.reader import Dataset
from batch_rl.replay.fixed import FixedReplay
from batch_rl.replay.source import BatchSource, Draw, Losses
from batch_rl.replay.uniform import UniformReplay
from batch_rl.sampling.gather import Gathering
from batch_rl.sampling.index import Preload
from batch_rl.sampling.plan import Transitions
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag


class MixedReplay(BatchSource):
    """A batch source whose batches begin with `Agent.offline_rows` transitions from fixed data.

    Those have no priorities, and an importance weight of 1. The rest are from the run's `own` replay.
    """

    def __init__(self, agent: Agent, data: Dataset, preload: Preload, own: UniformReplay):
        self._fixed = FixedReplay(dataclasses.replace(agent, batch_size=agent.offline_rows), data, preload)
        self._own = own
        self._size, self._fixed_rows = agent.batch_size, agent.offline_rows

    def load(self, device_bytes: float, stop: StopFlag) -> None:
        self._fixed.load(0, stop)  # Mixed batches are put together on the host.

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        fixed = self._fixed.draw(rng, batches, self._own.horizon)
        if self._fixed_rows == self._size:
            return fixed
        own = self._own.draw(rng, batches)
        ones = np.ones(batches * self._fixed_rows, np.float32)
        importance = None if own.importance is None else _interleaved([ones, own.importance], batches)
        return Draw(_Joined([fixed.gather, own.gather], batches), importance=importance, places=own.places)

    def take_losses(self, draw: Draw, losses: Losses) -> None:
        if draw.importance is not None:
            rows = np.concatenate(jax.device_get(losses)).reshape(-1, self._size)
            self._own.take_losses(draw, [rows[:, self._fixed_rows :].ravel()])


def _interleaved(parts: Sequence[Array], batches: int) -> Array:
    """Joins parts that each hold some rows of every batch. Returns the whole batches, one after another."""
    rest = parts[0].shape[1:]
    return np.concatenate([part.reshape(batches, -1, *rest) for part in parts], axis=1).reshape(-1, *rest)


class _Joined:
    """A `Gathering` whose batches each take some rows from every one of `parts`."""

    def __init__(self, parts: Sequence[Gathering], batches: int):
        self._parts, self._batches = parts, batches
        self._result: Transitions | None = None

    def fill(self, count: int | None = None) -> None:
        for part in self._parts:
            part.fill(count)

    def start(self, executor: Executor, threads: int) -> None:
        for part in self._parts:
            part.start(executor, threads)

    def result(self) -> Transitions:
        if self._result is None:
            columns = zip(*(part.result() for part in self._parts), strict=True)
            self._result = Transitions(*(_interleaved(column, self._batches) for column in columns))
        return self._result
