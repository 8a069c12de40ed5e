"""Holds a dataset's episodes in memory as tiles (see frames/tiles.py), so that a batch needs no inflating."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batch_rl.frames.tiles import Cutter, NoRoom, TiledFrames, Tiling, check_room
from batch_rl.sampling.gather import Transitions
from batch_rl.sampling.step_table import StepTable
from batch_rl.sampling.subsets import Selection
from batch_rl.storage.episode import BLOCK_ROWS
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array

_PIECE = 8 * BLOCK_ROWS  # How many frames are inflated at a time: few enough to stay in the CPU's cache.
_SAMPLE = 100_000  # After this many frames, the memory that all will need is extrapolated.
_STEP_BYTES = 9  # The size of one row of a `StepTable`.


class Decoded(NamedTuple):
    """The frames and steps of the selected episodes, laid out one episode after another.

    An episode takes `length + stack_size` rows: its blank frames, a frame per step, and its final frame. A frame's id
    is its row. A step is stored in the row of the oldest frame of its state.
    """

    frames: TiledFrames
    steps: StepTable
    first_rows: Array  # The first row of every episode of every shard. Unselected episodes take no rows.
    first_episodes: Array  # For each shard, the index in `first_rows` of its first episode.
    stack_size: int

    def rows(self, shards: Array, episodes: Array, steps: Array) -> Array:
        return self.first_rows[self.first_episodes[shards] + episodes] + steps

    def transitions(self, rows: Array, horizon: int, gamma: float) -> Transitions:
        """Returns the transitions that begin at these rows, with ids in place of their frames."""
        window = np.arange(self.stack_size + 1)
        return self.steps.transitions(rows, horizon, gamma, lambda rows: rows[:, None] + window)


def decode(
    shards: Sequence[Shard],
    selection: Selection,
    budget: float,
    on_progress: Callable[[float], None],
    must_repeat: bool = False,
) -> Decoded:
    """Reads every episode that has a selected step, and tells `on_progress` the share that is done.

    Raises NoRoom as soon as it is clear that they need more than `budget` bytes or, with `must_repeat`, that
    their tiles do not repeat.
    """
    spec = shards[0].spec
    stack, tiling = spec.stack_size, Tiling.of(spec.observation_shape, spec.observation_dtype)
    counts = np.array([shard.info.episodes for shard in shards])
    first_episodes = np.cumsum(counts) - counts
    wanted = np.zeros(counts.sum(), np.bool_)
    wanted[first_episodes[selection.shard] + selection.episode] = True
    sizes = wanted * (np.concatenate([shard.table.length for shard in shards]).astype(np.int64) + stack)
    first_rows, total = np.cumsum(sizes) - sizes, int(sizes.sum())
    fixed_bytes = total * (4 * tiling.per_frame + _STEP_BYTES)
    check_room(fixed_bytes, budget)

    numbers, steps = np.empty((total, tiling.per_frame), np.uint32), StepTable.empty(total)
    cutter, tiles, done = Cutter(tiling), bytearray(), 0  # A bytearray grows without a second copy.
    for episode in _episodes(shards, np.split(wanted, first_episodes[1:])):
        steps.put(done + np.arange(episode.length), episode, 0)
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
    return Decoded(frames, steps, first_rows, first_episodes, stack)


def _episodes(shards: Sequence[Shard], wanted: Sequence[Array]) -> Iterator[StoredEpisode]:
    for shard, chosen in zip(shards, wanted, strict=True):
        own = shard.unloaded()  # A temporary handle, so that the tables it loads are freed afterwards.
        yield from (StoredEpisode(own, number) for number in np.flatnonzero(chosen).tolist())
