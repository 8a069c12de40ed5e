"""Opens the shards of some runs when they are first needed, and bounds the memory that they take."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from batch_rl.playback.compact import CompactShard
from batch_rl.sampling.steps import StepReader, StepTable
from batch_rl.storage.compact import shards_to_make
from batch_rl.storage.manifest import Run
from batch_rl.storage.shard import Shard
from batch_rl.storage.shared import SharedArrays, reserve

# Estimates of the memory that a shard takes once it has been sampled. The cost per episode is its final frame.
_BYTES_PER_ROW, _BYTES_PER_EPISODE = 3.5, 400


class Shards:
    """The shards of `runs`, numbered from 0 through all of them.

    `open(number)` returns a shard, and `steps` reads their actions and rewards. Both keep what they have read: all
    of it, or with `cache_bytes` about that much of the most recently used. Whatever a caller holds stays valid.
    """

    def __init__(self, runs: Sequence[Run], cache_bytes: float | None = None):
        self.runs, self._cache_bytes = runs, cache_bytes
        self.spec = runs[0][1].environment  # All the runs have frames of this kind.
        places = [(folder, manifest, info) for folder, manifest in runs for info in manifest.shards]
        self.infos = [info for _, _, info in places]
        # The position in `runs` of each shard's run.
        self.run_of = np.repeat(np.arange(len(runs)), [len(manifest.shards) for _, manifest in runs])
        # For each shard, whether its frames are made on first use.
        self.is_compact = np.concatenate(
            [np.isin([info.index for info in run[1].shards], list(shards_to_make(*run))) for run in runs]
        )
        kinds = [CompactShard if is_compact else Shard for is_compact in self.is_compact]
        self._shared: list[SharedArrays] = []
        costs = [info.rows * _BYTES_PER_ROW + info.episodes * _BYTES_PER_EPISODE for info in self.infos]
        cache = functools.lru_cache(max(1, int(cache_bytes / np.mean(costs))) if cache_bytes else None)
        held: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()  # Cached, or in use.
        # These do not refer to `self`. In a cycle, a dropped dataset would keep its memory until the next collection.
        self.open = open_shard = cache(lambda n: held.get(n) or held.setdefault(n, kinds[n](*places[n])))
        table_of = cache(lambda number: StepTable(open_shard(number)))
        self.steps = StepReader(table_of, len(places), keep=not cache_bytes)

    def __len__(self) -> int:
        return len(self.infos)

    def share(self) -> None:
        """Makes the processes that are started later share what they read. With `cache_bytes`, each keeps its own."""
        if not self._cache_bytes and not self._shared:
            with contextlib.suppress(OSError):  # Under a limit on address space, too, each keeps its own.
                self.__setstate__(reserve([self.open(n).room_to_share() for n in range(len(self))]))

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out all that has been read. Only a process that is being started can receive shared memory."""
        return Shards, (self.runs, self._cache_bytes), self._shared if get_spawning_popen() else None

    def __setstate__(self, shared: list[SharedArrays]) -> None:
        self._shared = shared
        for number, arrays in enumerate(shared):
            self.open(number).shared = arrays
