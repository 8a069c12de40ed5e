"""Reads many frames out of compressed blocks in one native call.

A block is up to 16 consecutive frames of an episode, compressed as one gzip member (a complete gzip stream, of which a
file may hold many). A call opens each file once, and inflates each block once and only as far as is needed. The plain
version of this module is `BlockEpisode.take`, which inflates whole blocks with libdeflate.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from batch_rl.frames import native
from batch_rl.system.arrays import Array

BLOCK_ROWS = 16  # As in csrc/blocks.cc.


class BlockFile(native.Struct):
    """Tells the native code where the blocks of some episodes are. It trusts that they lie within the source.

    Args:
        source: the file's path, or its bytes as an array.
        offsets: uint32 or int64: where each gzip member starts, and where the last one ends.
        first_blocks: int64: the member at which each episode begins.
        rows: int64: how many frames each episode has in its blocks.
        fingerprints: a uint16 per member, or None if the members need no check. Each is 0 until its member has passed
            its CRC, and then a hash of the compressed bytes. Later reads that find the same hash can stop early.
    """

    def __init__(
        self,
        source: Path | Array,
        offsets: Array,
        first_blocks: Array,
        rows: Array,
        fingerprints: Array | None,
    ):
        path = np.frombuffer(os.fsencode(source) + b"\0", np.uint8) if isinstance(source, Path) else None
        contents = None if isinstance(source, Path) else source
        super().__init__(path, contents, fingerprints, offsets, offsets.itemsize, first_blocks, rows)


class BlockRead:
    """A read of B examples, each of which is W frames of one episode. Threads may `run` different examples at once.

    Args:
        files: each example's file.
        episodes: (B,) int64: each example's episode, among those of its file.
        rows: (B, W) int64: which of that episode's frames to read.
        out: (B, W, *frame): where they go.
    """

    def __init__(self, files: Sequence[BlockFile], episodes: Array, rows: Array, out: Array):
        self._files = files  # Kept alive, since the struct has only their addresses.
        self._unread = np.zeros(len(rows), np.bool_)
        sizes = out.nbytes // rows.size, rows.shape[1]
        self._struct = native.Struct(*sizes, native.addresses(files), episodes, rows, out, self._unread)

    def run(self, start: int, stop: int) -> Iterable[int]:
        """Reads the examples from `start` up to `stop`, and returns those that it could not read.

        Those have a frame that no block holds, or a block that is unreadable or damaged.
        """
        library = native.library()
        if not library or (unread := library.read_windows(self._struct.address, start, stop)) < 0:
            return range(start, stop)
        return (start + np.flatnonzero(self._unread[start:stop])).tolist() if unread else ()
