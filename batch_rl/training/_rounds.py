"""Feeds the learner from a batch source. A *round* is a group of updates whose batches are drawn together.

The next round's batches are chosen before the current ones' losses are known, so that their frames can be gathered
while the learner is busy. In return, the source receives each round's losses after the next has been drawn, so new
priorities take effect one round late. That lag is fixed, so results never depend on timing.
"""

import ctypes
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.update import Prepared
from batch_rl.kernels import native
from batch_rl.replay.source import BatchSource, Draw, Losses
from batch_rl.storage.metrics_file import Metrics, learning_metrics
from batch_rl.system.machine import usable_cores

_MAX_THREADS = 4  # More threads would only wait for the GIL.


class Rounds:
    """Call `sample` and then `learn` for each round, and `finish` at the end of an iteration.

    `has_gaps` says that a round is one update, and that the agent acts several times between two. With the sparse
    kernels, whose thread count can be set, the two then *overlap*: half of the cores act, while the others run
    `Learner.prepare` for the next update. The weights stand still meanwhile, so the result is exactly the same.
    """

    def __init__(
        self, learner: Learner, source: BatchSource, compute: Compute, busy_cores: int, has_gaps: bool = False
    ):
        self._learner, self._source, self._compute = learner, source, compute
        cores = compute.limited(usable_cores()) or 1
        # Spare cores gather the next round's frames. On a CPU an update needs every core, so the caller does.
        self._threads = min(_MAX_THREADS, max(0, cores - busy_cores)) if compute.accelerator else 0
        self.acting_threads: int | None = None  # None means all cores.
        self._overlaps = has_gaps and cores > 1 and compute.path == "sparse"
        if self._overlaps:
            self.acting_threads = cores // 2
            learner.threads = cores - self.acting_threads
        self._executor = ThreadPoolExecutor(max(1, self._threads))  # It starts no thread until it has work.
        self._preparing: Future[Prepared] | None = None
        self._is_prepared = ctypes.c_bool()
        self._upcoming: Draw | None = None
        self._unreported: tuple[Draw, Losses] | None = None
        self._next_round: tuple[np.random.Generator, int]  # What to draw it with, and its number of updates.
        self._updates = 0

    def sample(self, rng: np.random.Generator, updates: int, next_updates: int) -> Draw:
        """Returns this round's batches, gathered here or by the overlap's thread.

        On a CPU it also draws the next round's. On an accelerator `learn` does that.
        """
        draw = self._upcoming or self._draw(rng, updates)
        if not self._preparing:
            draw.batches()
        self._next_round = rng, next_updates
        if not self._compute.accelerator:
            self._draw_ahead()
        return draw

    def _draw_ahead(self) -> None:
        rng, updates = self._next_round
        self._report_losses()
        self._upcoming = self._draw(rng, updates) if updates else None

    def gather_ahead(self, transitions: int) -> None:
        """Uses a tick without an update to gather the frames of some `transitions` of the next round."""
        if self._upcoming and not self._overlaps:
            self._upcoming.gather.fill(transitions)

    def learn(self, draw: Draw, due: Sequence[int]) -> None:
        """Makes one update for each entry of `due`, which lists the steps of the run at which they fall due."""
        if prepared := self._take_prepared():
            losses = [self._learner.apply(prepared, due[0])]
        else:
            lookup = draw.lookup() if draw.lookup else None
            losses = self._learner.learn(draw.batches(), due, draw.importance, lookup)
        if self._compute.accelerator:  # Only now, so that the device has work meanwhile.
            self._draw_ahead()
        self._unreported = draw, losses  # By the next round, the device has had time to compute them.
        self._updates += len(due)
        if not self._compute.accelerator:
            self._learner.wait()  # Otherwise the stopwatch would charge the update to the next part.
        if self._overlaps and self._upcoming:
            self._is_prepared.value = False
            self._preparing = self._executor.submit(self._prepare, self._upcoming)

    def finish(self) -> Metrics:
        """Returns the iteration's number of updates and mean metrics.

        It reports the last losses and discards the next round, so that a checkpoint need not store either.
        """
        self._take_prepared()
        self._report_losses()
        self._upcoming = None
        updates, self._updates = self._updates, 0
        return {"updates": updates, **learning_metrics(self._learner.take_metrics())}

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _draw(self, rng: np.random.Generator, batches: int) -> Draw:
        draw = self._source.draw(rng, batches)
        if self._threads:
            draw.gather.start(self._executor, self._threads)
        return draw

    def _report_losses(self) -> None:
        if self._unreported:
            self._source.take_losses(*self._unreported)
        self._unreported = None

    def _prepare(self, draw: Draw) -> Prepared:
        prepared = self._learner.prepare(draw.gather.result(), draw.importance)
        prepared.metrics.block_until_ready()
        self._is_prepared.value = True
        return prepared

    def _take_prepared(self) -> Prepared | None:
        """Helps the other thread to finish `_prepare` and returns the result, or None if it has not begun one."""
        preparing, self._preparing = self._preparing, None
        if not preparing:
            return None
        if self._upcoming:  # The other thread would be idle while this one sets the backward pass going.
            self._upcoming.gather.start(self._executor, 1)
        native.load().help_until(self._is_prepared)
        return preparing.result()
