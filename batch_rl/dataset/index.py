"""The index behind a `Dataset`: which steps are selected, and where each one is stored."""

from collections.abc import Sequence

import numpy as np

from batch_rl.dataset.gather import Pick
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import Manifest
from batch_rl.dataset.shard import Shard, StoredEpisode
from batch_rl.dataset.subsets import Selection
from batch_rl.system.arrays import Array

Run = tuple[RunFolder, Manifest]
Window = tuple[
    StoredEpisode, int, int
]  # An episode, a step of it, and the step at which the selection stops.


class StepIndex:
    """Numbers the selected steps from 0, through all of their episodes, shards and runs."""

    def __init__(self, runs: Sequence[Run], shards: Sequence[Shard], selection: Selection):
        self.runs = runs
        self.shards = shards
        self.selection = selection
        self._ends = np.cumsum(selection.steps)
        self.num_steps = int(self._ends[-1])

    def locate(self, positions: Array) -> list[Window]:
        """Finds the steps with these numbers."""
        rows = np.searchsorted(self._ends, positions, side="right")
        selection = self.selection
        stops = selection.stop[rows]
        steps = stops - (self._ends[rows] - positions)
        columns = (selection.shard[rows], selection.episode[rows], steps, stops)
        return [
            (StoredEpisode(self.shards[shard], episode), step, stop)
            for shard, episode, step, stop in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def draw_windows(self, rng: np.random.Generator, count: int) -> list[Window]:
        """Draws steps uniformly, with replacement."""
        return self.locate(rng.integers(self.num_steps, size=count))

    def draw(self, rng: np.random.Generator, count: int) -> list[Pick]:
        """Draws the same steps as `draw_windows`, in the form that `Gather` takes."""
        return [window[:2] for window in self.draw_windows(rng, count)]

    def preload(self) -> None:
        """Reads the selected shards into memory, still compressed."""
        for number in np.unique(self.selection.shard):
            self.shards[number].preload()
