"""Lets the worker processes of a data loader share what they load of each shard, which is about 2.5 bytes a step.

Each large array of a shard, such as its actions, has a place reserved in shared memory. The first worker to need the
array writes it there. A place takes no memory until it is written.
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

_HEADER = 16  # Bytes before an array: its length, and its type's letter, which is 0 until it is complete.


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
        """Locks the place at this offset against other processes. The lock is released if this process is killed."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, place)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, place)


@dataclass(frozen=True, eq=False)
class SharedArrays:
    """The places in shared memory that are reserved for one shard's arrays."""

    memory: _Memory
    places: Mapping[str, slice]  # Each array's range of bytes, including its header.

    def get(self, name: str, load: Callable[[], Array]) -> Array:
        """Returns the shared copy of a one-dimensional array, and calls `load` if no process has done so yet.

        An array that is too large for its place is returned as a private copy.
        """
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
    """Hands out places in shared memory.

    Each `_Memory` keeps two file descriptors open, so several datasets share one. A new one is at least as large as
    all the places in use, which keeps their number small.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._sizes: weakref.WeakKeyDictionary[SharedArrays, int] = weakref.WeakKeyDictionary()
        self._latest: Callable[[], _Memory | None] = lambda: None

    def __call__(self, rooms: Sequence[Mapping[str, int]]) -> list[SharedArrays]:
        """Returns the places for each entry of `rooms`, which gives the bytes that each array may take."""
        sizes = [{name: _HEADER + -(-n // _HEADER) * _HEADER for name, n in room.items()} for room in rooms]
        needed, reserved = sum(sum(own.values()) for own in sizes), []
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
                reserved.append(SharedArrays(memory, places))
                self._sizes[reserved[-1]] = sum(own.values())
        return reserved


reserve = _Reserver()
os.register_at_fork(after_in_child=reserve.forget)  # Or parent and child would hand out the same places.
