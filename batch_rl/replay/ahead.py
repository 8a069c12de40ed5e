"""Drawing ahead: the next batches are chosen before the current ones are learned from.

Their frames can then be gathered while the learner is busy. In return, the source receives each draw's losses
after the next draw has been made, so new priorities take effect one draw late. That lag is fixed, so results
never depend on timing.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from batch_rl.replay.source import BatchSource, Draw

_MAX_THREADS = 4  # More threads would only wait for the GIL.


class DrawAhead:
    """Keeps the next draw ready. Threads gather its frames, or the caller does if there are no `spare_cores`."""

    def __init__(self, source: BatchSource, spare_cores: int):
        self._source = source
        self._threads = min(_MAX_THREADS, max(0, spare_cores))
        self._executor = ThreadPoolExecutor(self._threads) if self._threads else None
        self.upcoming: Draw | None = None
        self._unreported: tuple[Draw, Sequence[jax.Array]] | None = None

    def take(self, rng: np.random.Generator, batches: int, next_batches: int) -> Draw:
        """Returns `batches` batches with their frames gathered, and draws `next_batches` for the next call."""
        current = self.upcoming or self._draw(rng, batches)
        current.gather.result()
        self._report_losses()
        self.upcoming = self._draw(rng, next_batches) if next_batches else None
        return current

    def give_losses(self, draw: Draw, losses: Sequence[jax.Array]) -> None:
        """Holds the losses until the next `take`, by when the device has had time to compute them."""
        self._unreported = draw, losses

    def finish(self) -> None:
        """Reports the last losses and drops the upcoming draw, so that a checkpoint need not store either."""
        self._report_losses()
        self.upcoming = None

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)

    def _draw(self, rng: np.random.Generator, batches: int) -> Draw:
        draw = self._source.draw(rng, batches)
        if self._executor:
            draw.gather.start(self._executor, self._threads)
        return draw

    def _report_losses(self) -> None:
        if self._unreported:
            self._source.take_losses(*self._unreported)
        self._unreported = None
