"""The index behind a `Dataset`: which steps are selected, and where each one is stored."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from batch_rl.frames.tiles import NoRoom, check_room
from batch_rl.sampling.decoded import Decoded, decode
from batch_rl.sampling.gather import Gathered, Gathering
from batch_rl.sampling.stored_gather import ShardTable, StoredGather
from batch_rl.sampling.subsets import Selection
from batch_rl.sampling.views import Batch, SequenceBatch, make_batch, make_sequences
from batch_rl.storage.manifest import Run as Run
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array
from batch_rl.system.machine import spare_memory

Preload = bool | Literal["decoded"]
# An episode, a step of it, and the step at which the selection stops.
Window = tuple[StoredEpisode, int, int]


class StepIndex:
    """Numbers the selected steps from 0, through all of their episodes, shards and runs."""

    def __init__(
        self,
        runs: Sequence[Run],
        shards: Sequence[Shard],
        selection: Selection,
        decoded: Decoded | None = None,
    ):
        self.runs = runs
        self.shards = shards
        self.selection = selection
        self.decoded = decoded
        self._table = ShardTable(shards)
        self._ends = np.cumsum(selection.steps)
        self.num_steps = int(self._ends[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return StepIndex, (self.runs, self.shards, self.selection)  # Decoded frames are not pickled.

    def narrowed(self, selection: Selection) -> "StepIndex":
        """Returns the index of a subset of these steps. It shares the shards and any decoded frames."""
        return StepIndex(self.runs, self.shards, selection, self.decoded)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Draws `count` step numbers uniformly, with replacement."""
        return rng.integers(self.num_steps, size=count)

    def places(self, positions: Array) -> tuple[Array, Array, Array, Array]:
        """Finds the steps with these numbers: each one's shard, episode and step, and where its selection stops."""
        rows, selection = self._ends.searchsorted(positions, side="right"), self.selection
        stops = selection.stop[rows]
        return selection.shard[rows], selection.episode[rows], stops - (self._ends[rows] - positions), stops

    def locate(self, positions: Array) -> list[Window]:
        columns = (column.tolist() for column in self.places(positions))
        return [
            (StoredEpisode(self.shards[shard], episode), step, stop)
            for shard, episode, step, stop in zip(*columns, strict=True)
        ]

    def gather(self, positions: Array, horizon: int, gamma: float) -> Gathering:
        """Returns the transitions that begin at the steps with these numbers."""
        if not (decoded := self.decoded):
            picks = np.array(self.places(positions)[:3], np.int64).T.copy()
            return StoredGather(self._table, picks, horizon, gamma)
        found = decoded.transitions(decoded.rows(*self.places(positions)[:3]), horizon, gamma)
        return Gathered(found._replace(frames=decoded.frames.take(found.frames)))

    def transitions(self, positions: Array, horizon: int, gamma: float) -> Batch:
        return make_batch(self.gather(positions, horizon, gamma).result(), self.shards[0].spec.stack_size)

    def sequences(self, positions: Array, length: int) -> SequenceBatch:
        return make_sequences(self.locate(positions), length)

    def selected_shards(self) -> list[Shard]:
        return [self.shards[number] for number in np.unique(self.selection.shard)]

    def load(self, preload: Preload, on_progress: Callable[[float], None]) -> str | None:
        """Keeps the frames in memory, as `preload` asks. If they do not fit, it returns a sentence that says so."""
        try:
            if preload == "decoded":
                self._decode(on_progress)
            elif preload:
                self._preload()
        except NoRoom as reason:
            instead = "decoded" if preload == "decoded" else "preloaded"
            return f"The data is read from its files, and not {instead}, since {reason}."
        return None

    def _preload(self) -> None:
        """Reads the selected shards into memory, still compressed, or raises NoRoom."""
        shards = self.selected_shards()
        check_room(sum(shard.preloaded_bytes() for shard in shards), spare_memory())
        for shard in shards:
            shard.preload()
        self._table = ShardTable(self.shards)

    def _decode(self, on_progress: Callable[[float], None]) -> None:
        """Reads the selected episodes into memory as tiles, or raises NoRoom."""
        self.decoded = decoded = decode(self.shards, self.selection, spare_memory(), on_progress)
        for shard, first in zip(self.shards, decoded.first_episodes, strict=True):
            shard.tiled = decoded.frames, decoded.first_rows[first:]
