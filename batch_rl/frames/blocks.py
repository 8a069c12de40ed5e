"""Reads parts of many compressed blocks in one native call, and inflates each block only as far as is needed.

A block is up to 16 frames, compressed as one gzip member (a complete gzip stream, of which a file may hold many). The
plain version of this module is `BlockEpisode.copy_rows`, which inflates whole blocks with libdeflate.
"""

import array
import ctypes
import os
from pathlib import Path

import numpy as np

from batch_rl.frames import native
from batch_rl.system.arrays import Array

_FIELDS = 9  # The number of fields in `struct Read` in csrc/blocks.h.

# A part of an inflated block: how many bytes to skip, how many to take after those, and their offset in the output.
Stretch = tuple[int, int, int]


class BlockFile:
    """A file of gzip members, as the native code reads it: from `contents` if given, and otherwise from `path`.

    `offsets` says where each member starts, and where the last one ends. `seals` has a uint16 per member, which is
    zero until the native code has checked that member's CRC. Later reads of the member can then stop early.
    """

    def __init__(self, path: Path, offsets: Array, seals: Array, contents: Array | None):
        name = np.frombuffer(os.fsencode(path) + b"\0", np.uint8)
        self._alive = name, seals, contents
        # The addresses of the file's name and of its contents. The one that is not used is 0.
        self.place = (native.address(name), 0) if contents is None else (0, native.address(contents))
        self._offsets, self._seals = offsets.data, native.address(seals)

    def locate(self, member: int) -> tuple[int, ...]:
        """Returns the first five fields of a member's `struct Read`, which say where it and its seal are."""
        return *self.place, self._offsets[member], self._offsets[member + 1], self._seals + 2 * member


class BlockReads:
    """Collects reads, and then carries them out together."""

    def __init__(self, library: ctypes.CDLL):
        self._library = library
        self._table: list[int] = []
        self._files: list[BlockFile] = []  # Kept alive, as the table has their addresses.
        self._members = bytearray(1)  # Never empty, so that it has an address.

    def from_file(self, file: BlockFile, member: int, raw_bytes: int, stretch: Stretch) -> None:
        """Adds a member that must pass its CRC, and inflate to `raw_bytes`."""
        self._files.append(file)
        self._table += (*file.locate(member), raw_bytes, *stretch)

    def from_memory(self, member: bytes, stretch: Stretch) -> None:
        """Adds a member that this process has compressed, and which therefore needs no check."""
        start = len(self._members)
        self._members += member
        self._table += (0, 0, start, start + len(member), 0, stretch[0] + stretch[1], *stretch)

    def run(self, out: Array) -> bool:
        """Writes each stretch to its place in `out`. Returns False if a member could not be read, or is damaged."""
        table, members = array.array("q", self._table), np.frombuffer(self._members, np.uint8)
        arguments = (
            table.buffer_info()[0],
            len(table) // _FIELDS,
            native.address(members),
            native.address(out),
        )
        return bool(self._library.read_blocks(*arguments))
