"""Feeds the learner from a batch source. A round is a group of updates whose batches are drawn together."""

from collections.abc import Sequence

import numpy as np

from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.replay.ahead import DrawAhead
from batch_rl.replay.source import BatchSource, Draw
from batch_rl.runs.metrics import Record, learning_metrics
from batch_rl.system.machine import usable_cores
from batch_rl.training._overlap import Overlap


class Rounds:
    """Call `sample` and then `learn` for each round, and `finish` at the end of an iteration."""

    def __init__(
        self, learner: Learner, source: BatchSource, compute: Compute, busy_cores: int, overlap: bool = False
    ):
        self._learner, self._compute = learner, compute
        # On a CPU an update needs every core, so none is spare.
        self._ahead = DrawAhead(source, usable_cores() - busy_cores if compute.accelerator else 0)
        self._overlap = Overlap(learner) if overlap else None
        self.acting_threads = self._overlap.acting_threads if self._overlap else None  # None means all cores.
        self._updates = 0

    def sample(self, rng: np.random.Generator, updates: int, next_updates: int) -> Draw:
        """Returns this round's batches, and draws the next round's."""
        draw = self._ahead.take(rng, updates, next_updates)
        if self._overlap and self._ahead.upcoming:
            self._overlap.gather(self._ahead.upcoming)
        return draw

    def gather_ahead(self, transitions: int) -> None:
        """Uses a tick without an update to gather the frames of some `transitions` of the next round."""
        if self._ahead.upcoming:
            self._ahead.upcoming.gather.fill(transitions)

    def learn(self, draw: Draw, due: Sequence[int]) -> None:
        """Makes one update for each entry of `due`, which lists the steps of the run at which they fall due."""
        if self._overlap and (prepared := self._overlap.take()):
            losses = [self._learner.apply(prepared, due[0])]
        else:
            lookup = draw.frames.lookup() if draw.frames else None
            losses = self._learner.learn(draw.gather.result(), due, draw.importance, lookup)
        self._ahead.give_losses(draw, losses)
        self._updates += len(due)
        if not self._compute.accelerator:
            self._learner.wait()  # Otherwise the stopwatch would charge the update to the next part.
        if self._overlap and self._ahead.upcoming:
            self._overlap.start(self._ahead.upcoming)

    def finish(self) -> Record:
        """Discards work done for the next round. Returns the iteration's number of updates and mean metrics."""
        if self._overlap:
            self._overlap.take()
        self._ahead.finish()
        updates, self._updates = self._updates, 0
        return {"updates": updates, **learning_metrics(self._learner.take_metrics())}

    def close(self) -> None:
        self._ahead.close()
        if self._overlap:
            self._overlap.close()
