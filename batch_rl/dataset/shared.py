"""Lets the worker processes of a data loader share what they load of each shard, which is about 2.5 bytes a step.

Each table has a place in one stretch of shared memory. The first worker to need a table writes it there.
A place takes no memory until it is written.
"""

import contextlib
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import numpy as np

from batch_rl.system.arrays import Array
from batch_rl.system.machine import nameless_file

_HEADER = 16  # Bytes before a table: its length, and then its type's letter, which is 0 until it is complete.


class SharedTables:
    """`room` gives, per shard, the bytes to reserve for each table. Processes that this one starts share them."""

    def __init__(self, room: Sequence[Mapping[str, int]], inherited: Any = None):
        self._room, end = room, 0
        self._places: list[dict[str, tuple[int, int]]] = []
        for sizes in room:
            places = {}
            for name, size in sizes.items():
                places[name] = end, size
                end += _HEADER + -(-size // _HEADER) * _HEADER
            self._places.append(places)
        self._file = inherited.detach() if inherited else nameless_file()
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, end)
        self.memory = np.frombuffer(mmap.mmap(self._file, end), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        """Any pickle but that for a new process gets empty memory of its own."""
        starting = context.get_spawning_popen()
        return SharedTables, (self._room, reduction.DupFd(self._file) if starting else None)

    @contextlib.contextmanager
    def locked(self, place: int) -> Iterator[None]:
        """Keeps other processes from a place. The system lets go of the lock if this one is killed."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, place)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, place)

    def shelf(self, shard: int) -> "Shelf":
        return Shelf(self, self._places[shard])


class Shelf(NamedTuple):
    """One shard's places."""

    tables: SharedTables
    places: Mapping[str, tuple[int, int]]  # By table: where its header is, and its room in bytes.

    def table(self, name: str, load: Callable[[], Array]) -> Array:
        """The shared copy of a one-dimensional table, or a private one if it outgrows its place."""
        start, room = self.places[name]
        place = self.tables.memory[start : start + _HEADER + room]
        header, data = place[:_HEADER].view(np.int64), place[_HEADER:]
        with self.tables.locked(start):
            if not header[1]:
                if (values := load()).nbytes > room:
                    return values
                data[: values.nbytes] = values.view(np.uint8)
                header[:] = values.nbytes, ord(values.dtype.char)
            return data[: header[0]].view(chr(header[1]))
