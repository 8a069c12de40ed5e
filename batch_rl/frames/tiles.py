"""Frames as tiles: a lossless form that is small, and from which any frame can be read at once.

A frame is cut into tiles of 12 x 12 bytes, and each distinct tile is kept once. An 84 x 84 frame is then the
numbers of its 49 tiles. Tiles exist only in memory, and are never written to a file.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from batch_rl.frames import native
from batch_rl.system.arrays import Array

SIDE = 12
TABLE_TILES = 1 << 17  # `Cutter` begins a new table once the current one has this many tiles (19 MB).
_FEW_FRAMES = 1024  # Fewer frames than this cannot show whether tiles repeat.


class NoRoom(Exception):
    """Frames cannot be kept as tiles. The message is a clause that says why."""


def check_room(needed: float, budget: float) -> None:
    if needed > budget:
        raise NoRoom(
            f"the frames need {needed / 1e9:.3g} GB or more, and there is room for {budget / 1e9:.3g} GB"
        )


class Tiling(NamedTuple):
    """How frames of one shape are cut. A frame counts as `height` lines of `width` bytes, whatever it holds."""

    height: int
    width: int
    tile_height: int

    @classmethod
    @functools.cache  # Every batch asks for it.
    def of(cls, shape: tuple[int, ...], dtype: DTypeLike) -> "Tiling":
        height = shape[0] if len(shape) > 1 else 1
        return cls(height, math.prod(shape) * np.dtype(dtype).itemsize // height, min(SIDE, height))

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles down and across a frame. Tiles at the edges are padded with zeros."""
        return -(-self.height // self.tile_height), -(-self.width // SIDE)

    @property
    def per_frame(self) -> int:
        return math.prod(self.grid)

    @property
    def tile_bytes(self) -> int:
        return self.tile_height * SIDE

    def assemble(self, tiles: Any) -> Any:
        """Joins tiles (N, per_frame, tile_bytes) into frames (N, height, width). It works in numpy and in JAX."""
        rows, columns = self.grid
        lines = tiles.reshape(-1, rows, columns, self.tile_height, SIDE).swapaxes(2, 3)
        return lines.reshape(-1, rows * self.tile_height, columns * SIDE)[:, : self.height, : self.width]


class TiledFrames(NamedTuple):
    """Frames that can be read by their ids, which are rows of `numbers`."""

    tiles: Array  # (M, tile_bytes) uint8
    numbers: Array  # (N, per_frame) uint32: rows of `tiles`.
    shape: tuple[int, ...]  # The shape of one frame.
    dtype: str

    def take(self, ids: Array, out: Array) -> None:
        """Fills the contiguous array `out`, which is (*ids.shape, *shape), with the frames that have these ids."""
        tiling, numbers = Tiling.of(self.shape, self.dtype), self.numbers.take(ids.ravel(), axis=0)
        if library := native.library():
            fields, inputs = native.Struct(*tiling), map(native.address, (self.tiles, numbers))
            library.join_tiles(fields.address, *inputs, ids.size, native.address(out))
        else:
            lines = out.view(np.uint8).reshape(-1, tiling.height, tiling.width)
            lines[:] = tiling.assemble(self.tiles[numbers])


class Cut(NamedTuple):
    """The result of cutting N frames into tiles."""

    # (N, per_frame) uint32: each tile's position among all that the cutter has kept, modulo 2**32.
    numbers: Array
    new_tiles: Array  # (M, tile_bytes) uint8: the tiles of these frames that were not yet in the table.

    @classmethod
    def join(cls, cuts: Sequence["Cut"]) -> "Cut":
        return cuts[0] if len(cuts) == 1 else cls(*map(np.concatenate, zip(*cuts, strict=True)))


class Cutter:
    """Cuts a stream of frames into tiles, and gives equal tiles the same number.

    It looks tiles up in a table that is cleared when it is full, so that its memory is bounded. A tile that appears
    again after that is kept a second time, under a new number.
    """

    def __init__(self, tiling: Tiling):
        self._tiling = tiling
        # The most frames that are added to the table in one call.
        self.most_frames = max(1, TABLE_TILES // 8 // tiling.per_frame)
        self.kept = 0  # How many tiles have been kept, in all tables so far.
        self.oldest = 0  # The number of the current table's first tile. Later frames use no earlier tile.
        self._frames = 0
        room, library = TABLE_TILES + self.most_frames * tiling.per_frame, native.library()
        self._table = _NativeTable(tiling, room, library) if library else _Table(tiling)

    def cut(self, frames: Array) -> Cut:
        """Cuts one or more frames, given as a contiguous array."""
        frames = frames.view(np.uint8).reshape(-1, self._tiling.height, self._tiling.width)
        cuts = [self._cut(frames[i : i + self.most_frames]) for i in range(0, len(frames), self.most_frames)]
        return Cut.join(cuts)

    def _cut(self, frames: Array) -> Cut:
        if self.kept - self.oldest >= TABLE_TILES:
            self._table.clear()
            self.oldest = self.kept
        numbers, new_tiles = self._table.add(frames)
        self.kept += len(new_tiles)
        self._frames += len(frames)
        return Cut(numbers + np.uint32(self.oldest % 2**32), new_tiles)

    def check_repeats(self) -> None:
        """Raises NoRoom if more than half of all the tiles so far were new."""
        if self._frames >= _FEW_FRAMES and 2 * self.kept > self._frames * self._tiling.per_frame:
            raise NoRoom("the frames do not repeat")


class _Table:
    """Numbers distinct tiles from 0, in the order in which they appear."""

    def __init__(self, tiling: Tiling):
        self._tiling = tiling
        self._numbers: dict[bytes, int] = {}

    def clear(self) -> None:
        self._numbers.clear()

    def add(self, frames: Array) -> Cut:
        tiling, known = self._tiling, self._numbers
        (rows, columns), before = tiling.grid, len(known)
        padded = np.pad(frames, ((0, 0), (0, -tiling.height % tiling.tile_height), (0, -tiling.width % SIDE)))
        tiles = padded.reshape(-1, rows, tiling.tile_height, columns, SIDE).swapaxes(2, 3)
        tiles = tiles.reshape(-1, tiling.tile_bytes)
        numbers = np.array([known.setdefault(tile.tobytes(), len(known)) for tile in tiles], np.uint32)
        distinct, firsts = np.unique(numbers, return_index=True)
        return Cut(numbers.reshape(len(frames), -1), tiles[firsts[distinct >= before]])


class _NativeTable:
    def __init__(self, tiling: Tiling, room: int, library: ctypes.CDLL):
        self._library, self._per_frame, self._shape = library, tiling.per_frame, native.Struct(*tiling)
        self._tiles = np.empty((room, tiling.tile_bytes), np.uint8)
        self._slots = np.zeros(2 << room.bit_length(), np.int32)
        # `struct Table` in csrc/tiles.cc. Its last field counts the tiles.
        self._table = native.Struct(self._tiles, self._slots, len(self._slots), 0)

    def clear(self) -> None:
        self._slots[:] = self._table.values[-1] = 0

    def add(self, frames: Array) -> Cut:
        before, numbers = self._table.values[-1], np.empty((len(frames), self._per_frame), np.uint32)
        inputs = self._shape.address, self._table.address, native.address(frames)
        self._library.cut_tiles(*inputs, len(frames), native.address(numbers))
        return Cut(numbers, self._tiles[before : self._table.values[-1]].copy())
