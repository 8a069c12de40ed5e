"""Gathers transitions from shards with no Python work per transition. The native half is frames/csrc/stored.cc."""

import array
from collections.abc import Sequence

import numpy as np

from batch_rl.frames import native
from batch_rl.sampling.gather import Gather, Pick
from batch_rl.storage.episode import BLOCK_ROWS
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array

_LONGEST_HORIZON = (
    1000  # Longer transitions mostly reach their episode's end, so they are all left to Python.
)


class ShardTable:
    """Tells native code where the tables of each loaded shard are."""

    def __init__(self, shards: Sequence[Shard]):
        self.shards = shards
        self._addresses = np.zeros(
            len(shards), np.int64
        )  # Each shard's `struct Shard`, or 0 until it is loaded.
        self.address = native.address(self._addresses)
        self._alive: list[object] = []

    def load(self, number: int) -> None:
        if self._addresses[number]:
            return
        shard = self.shards[number]
        file, seals, table = shard.block_file, shard.seals, shard.table
        tables = (
            shard.offsets,
            shard.first_blocks,
            table.first_row,
            table.length,
            shard.actions,
            shard.rewards,
        )
        columns = [np.ascontiguousarray(values) for values in tables]
        fields = [*file.place, native.address(seals)]
        for column in columns:
            kind = ord(column.dtype.kind) * 256 + column.itemsize
            fields += native.address(column), len(column), kind * column.dtype.isnative
        struct = np.array(fields, np.int64)
        self._alive += file, seals, columns, struct
        self._addresses[number] = native.address(struct)


class StoredGather(Gather):
    """A `Gather` that reads from shards in native code.

    The native code leaves a few transitions to the Python code of `Gather`: those that reach their episode's end, and
    those whose shard is damaged or not yet loaded.
    """

    def __init__(self, table: ShardTable, picks: Array, horizon: int, gamma: float):
        """Prepares to read the transitions in `picks`, which is (B, 3) int64: each one's shard, episode and step."""

        def pick(i: int) -> Pick:
            shard, episode, step = picks[i].tolist()
            table.load(shard)
            return StoredEpisode(table.shards[shard], episode), step

        spec = table.shards[0].spec
        super().__init__(spec, len(picks), pick, horizon, gamma)
        self._powers = array.array("d", [gamma**k for k in range(min(horizon, _LONGEST_HORIZON))])
        sizes = BLOCK_ROWS, spec.stack_size, spec._frame_bytes, len(self._powers)
        addresses = map(native.address, (picks, *self._out[:3]))
        self._job = array.array("q", [*sizes, self._powers.buffer_info()[0], table.address, *addresses])

    def _fill(self, numbers: Sequence[int]) -> None:
        if self._horizon <= _LONGEST_HORIZON and (library := native.library()):
            left = array.array("q", numbers)
            numbers = left[: library.gather_stored(self._job.buffer_info()[0], *left.buffer_info())]
        if numbers:
            super()._fill(numbers)
