"""Lets the worker processes of a data loader share what they load of each shard, which is about 2.5 bytes a step.

Each table has a place in shared memory. The first worker to need a table writes it there.
A place takes no memory until it is written.
"""

import contextlib
import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any

import numpy as np

from batch_rl.system.arrays import Array
from batch_rl.system.machine import nameless_file

_HEADER = 16  # Bytes before a table: its length, and then its type's letter, which is 0 until it is complete.


class _Memory:
    """Shared memory. It can be pickled only for a process that is being started."""

    def __init__(self, size: int, inherited: Any = None):
        self._file = inherited.detach() if inherited else nameless_file()
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, size)
        self.bytes = np.frombuffer(mmap.mmap(self._file, size), np.uint8)
        self.used = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, (len(self.bytes), reduction.DupFd(self._file))

    @contextlib.contextmanager
    def locked(self, place: int) -> Iterator[None]:
        """Keeps other processes from a place. The system lets go of the lock if this one is killed."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, place)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, place)


@dataclass(frozen=True, eq=False)
class Shelf:
    """One shard's places."""

    memory: _Memory
    places: Mapping[str, slice]  # By table, with its header.

    def table(self, name: str, load: Callable[[], Array]) -> Array:
        """The shared copy of a one-dimensional table, or a private one if it outgrows its place."""
        place = self.memory.bytes[self.places[name]]
        header, data = place[:_HEADER].view(np.int64), place[_HEADER:]
        with self.memory.locked(self.places[name].start):
            if not header[1]:
                if (values := load()).nbytes > len(data):
                    return values
                data[: values.nbytes] = values.view(np.uint8)
                header[:] = values.nbytes, ord(values.dtype.char)
            return data[: header[0]].view(chr(header[1]))


class _Reserver:
    """Each `_Memory` holds two files open, so datasets share one. A new one is as large as all that is in use."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._sizes: weakref.WeakKeyDictionary[Shelf, int] = weakref.WeakKeyDictionary()
        self._latest: Callable[[], _Memory | None] = lambda: None

    def __call__(self, rooms: Sequence[Mapping[str, int]]) -> list[Shelf]:
        """Returns a shelf for each entry of `rooms`, which gives the bytes that each table may take."""
        sizes = [{name: _HEADER + -(-n // _HEADER) * _HEADER for name, n in room.items()} for room in rooms]
        needed, shelves = sum(sum(own.values()) for own in sizes), []
        with self._lock:
            memory = self._latest()
            if not memory or memory.used + needed > len(memory.bytes):
                memory = _Memory(max(needed, sum(self._sizes.values())))
                self._latest = weakref.ref(memory)
            for own in sizes:
                places = {}
                for name, size in own.items():
                    places[name] = slice(memory.used, memory.used + size)
                    memory.used += size
                shelves.append(Shelf(memory, places))
                self._sizes[shelves[-1]] = sum(own.values())
        return shelves


reserve = _Reserver()
os.register_at_fork(after_in_child=reserve.forget)  # Or parent and child would hand out the same places.
