"""Feeds the learner from a batch source. A *round* is a group of updates whose batches are drawn together.

The next round's batches are chosen before the current ones are learned from, so that their frames can be gathered
while the learner is busy. In return, the source receives each round's losses after the next has been drawn, so new
priorities take effect one round late. That lag is fixed, so results never depend on timing.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.replay.source import BatchSource, Draw, Losses
from batch_rl.runs.metrics import learning_metrics
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.machine import usable_cores
from batch_rl.training._overlap import Overlap

_MAX_THREADS = 4  # More threads would only wait for the GIL.


class Rounds:
    """Call `sample` and then `learn` for each round, and `finish` at the end of an iteration."""

    def __init__(
        self, learner: Learner, source: BatchSource, compute: Compute, busy_cores: int, overlap: bool = False
    ):
        self._learner, self._source, self._compute = learner, source, compute
        # Spare cores gather the next round's frames. On a CPU an update needs every core, so the caller does.
        self._threads = min(_MAX_THREADS, max(0, usable_cores() - busy_cores)) if compute.accelerator else 0
        self._executor = ThreadPoolExecutor(self._threads) if self._threads else None
        self._overlap = Overlap(learner) if overlap else None
        self.acting_threads = self._overlap.acting_threads if self._overlap else None  # None means all cores.
        self._upcoming: Draw | None = None
        self._unreported: tuple[Draw, Losses] | None = None
        self._updates = 0

    def sample(self, rng: np.random.Generator, updates: int, next_updates: int) -> Draw:
        """Returns this round's batches with their frames gathered, and draws the next round's."""
        draw = self._upcoming or self._draw(rng, updates)
        draw.gather.result()
        self._report_losses()
        self._upcoming = self._draw(rng, next_updates) if next_updates else None
        if self._overlap and self._upcoming:
            self._overlap.gather(self._upcoming)
        return draw

    def gather_ahead(self, transitions: int) -> None:
        """Uses a tick without an update to gather the frames of some `transitions` of the next round."""
        if self._upcoming:
            self._upcoming.gather.fill(transitions)

    def learn(self, draw: Draw, due: Sequence[int]) -> None:
        """Makes one update for each entry of `due`, which lists the steps of the run at which they fall due."""
        if self._overlap and (prepared := self._overlap.take()):
            losses = [self._learner.apply(prepared, due[0])]
        else:
            lookup = draw.lookup() if draw.lookup else None
            losses = self._learner.learn(draw.gather.result(), due, draw.importance, lookup)
        self._unreported = draw, losses  # By the next round, the device has had time to compute them.
        self._updates += len(due)
        if not self._compute.accelerator:
            self._learner.wait()  # Otherwise the stopwatch would charge the update to the next part.
        if self._overlap and self._upcoming:
            self._overlap.start(self._upcoming)

    def finish(self) -> Metrics:
        """Returns the iteration's number of updates and mean metrics.

        It reports the last losses and discards the next round, so that a checkpoint need not store either.
        """
        if self._overlap:
            self._overlap.take()
        self._report_losses()
        self._upcoming = None
        updates, self._updates = self._updates, 0
        return {"updates": updates, **learning_metrics(self._learner.take_metrics())}

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
        if self._overlap:
            self._overlap.close()

    def _draw(self, rng: np.random.Generator, batches: int) -> Draw:
        draw = self._source.draw(rng, batches)
        if self._executor:
            draw.gather.start(self._executor, self._threads)
        return draw

    def _report_losses(self) -> None:
        if self._unreported:
            self._source.take_losses(*self._unreported)
        self._unreported = None
