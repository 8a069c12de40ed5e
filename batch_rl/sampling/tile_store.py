"""The frame store that holds frames in memory as tiles (see frames/tiles.py), so that a batch needs no inflating."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from batch_rl.frames.blocks import BLOCK_ROWS
from batch_rl.frames.tiles import Cutter, NoRoom, TiledFrames, Tiling, check_room
from batch_rl.sampling.shards import Shards
from batch_rl.sampling.steps import StepReader, StepTable
from batch_rl.sampling.stores import Fetch
from batch_rl.storage.shard import StoredEpisode
from batch_rl.system.arrays import Array, aligned_empty

_PIECE = 8 * BLOCK_ROWS  # How many frames are inflated at a time: few enough to stay in the CPU's cache.
_SAMPLE = 100_000  # After this many frames, the memory that all will need is extrapolated.
_STEP_BYTES = 8  # The most that a step takes in a `StepTable`.


class FrameIds(NamedTuple):
    """Gives each frame of some episodes an id. An episode has `length + stack_size`: its blank and final frames too."""

    first_ids: Array  # The first id of every episode of every shard. Those that were not wanted have no ids.
    first_episodes: Array  # For each shard, the index in `first_ids` of its first episode.

    def first(self, shards: Array, episodes: Array) -> Array:
        return self.first_ids[self.first_episodes[shards] + episodes]


class TileStore(NamedTuple):
    frames: TiledFrames
    ids: FrameIds

    def fetch(self, shards: Array, episodes: Array, numbers: Array) -> Fetch:
        ids = self.ids.first(shards, episodes)[:, None] + numbers
        out = aligned_empty((*ids.shape, *self.frames.shape), self.frames.dtype)
        return Fetch(out, lambda start, stop: self.frames.take(ids[start:stop], out[start:stop]))

    def rows(self, shard: int, episode: StoredEpisode, first: int, count: int) -> Array:
        numbers = np.arange(first, first + count)
        return self.fetch(np.array([shard]), np.array([episode.number]), numbers[None]).result()[0]


def decode(
    shards: Shards,
    wanted: Sequence[Array],
    budget: float,
    on_progress: Callable[[float], None],
    must_repeat: bool,
) -> tuple[TileStore, StepReader]:
    """Reads the `wanted` episodes, given as a mask per shard. Returns their frames and their steps.

    It tells `on_progress` the share that is done. It raises NoRoom as soon as it is clear that they need more than
    `budget` bytes or, with `must_repeat`, that their tiles do not repeat.
    """
    spec = shards.spec
    stack, tiling = spec.stack_size, Tiling.of(spec.observation_shape, spec.observation_dtype)
    sizes = np.concatenate([own * (shards.open(n).table.length + stack) for n, own in enumerate(wanted)])
    counts, total = np.array([len(own) for own in wanted]), int(sizes.sum())
    fixed_bytes = total * (4 * tiling.per_frame + _STEP_BYTES)
    check_room(fixed_bytes, budget)

    numbers, done, tables = np.empty((total, tiling.per_frame), np.uint32), 0, {}
    cutter, tiles = Cutter(tiling), bytearray()  # A bytearray grows without a second copy.
    for number in (number for number, own in enumerate(wanted) if own.any()):
        shard = shards.open(number).unloaded()  # So that all it reads is freed afterwards.
        tables[number] = StepTable(shard, wanted[number])
        for episode in (StoredEpisode(shard, n) for n in np.flatnonzero(wanted[number]).tolist()):
            rows = episode.length + stack
            for row in range(0, rows, _PIECE):
                cut = cutter.cut(episode.rows(row, min(_PIECE, rows - row)))
                numbers[done : done + len(cut.numbers)] = cut.numbers
                tiles += cut.new_tiles.data
                done += len(cut.numbers)
                check_room(fixed_bytes + len(tiles) * (total / done if done > _SAMPLE else 1), budget)
                if must_repeat:
                    cutter.check_repeats()
            on_progress(done / total)
    if cutter.kept >= 2**31:
        raise NoRoom("the frames have too many different tiles")
    table = np.frombuffer(tiles, np.uint8).reshape(-1, tiling.tile_bytes)
    frames = TiledFrames(table, numbers, spec.observation_shape, spec.observation_dtype)
    ids = FrameIds(np.cumsum(sizes) - sizes, np.cumsum(counts) - counts)
    return TileStore(frames, ids), StepReader(tables.__getitem__, len(shards), keep=True)
