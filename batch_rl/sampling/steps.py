"""Reads the actions, rewards and endings of drawn steps, from many shards in one native call."""

import bisect
from collections.abc import Callable

import numpy as np

from batch_rl.frames import native
from batch_rl.storage.episode import STEP, TERMINAL, TRUNCATED
from batch_rl.storage.shard import Shard
from batch_rl.system.arrays import Array


class StepTable(native.Struct):
    """The steps of one shard, as `struct StepTable` in frames/csrc/steps.cc reads them.

    With `wanted`, which has a bool per episode, it keeps only those episodes' steps.
    """

    def __init__(self, shard: Shard, wanted: Array | None = None):
        lengths, rows = shard.table.length, shard.episode_rows
        self._actions, self._rewards = shard.actions, shard.rewards
        self._shard = shard if wanted is None else None  # Held, so that it is still open to fetch frames.
        if wanted is not None:
            kept, rows = np.repeat(wanted, rows), rows * wanted
            self._actions, self._rewards = self._actions[kept], self._rewards[kept]
        self.longest = int(lengths.max())
        # For each episode: how many of the shard's steps come before it, the row of its step 0, and how it ends.
        self._first_steps = np.concatenate([[0], lengths.cumsum()])
        self._first_rows = rows.cumsum() - lengths
        self._endings = np.where(shard.table.truncated, TRUNCATED, TERMINAL).astype(np.int8)
        columns = self._actions, self._actions.itemsize, self._rewards, self._rewards.itemsize
        super().__init__(len(lengths), self._first_steps, self._first_rows, self._endings, *columns)

    def read(self, episode: int, step: int, out: Array) -> tuple[int, int]:
        """Fills `out` with the steps from this one on, up to its episode's end. Returns its own episode and step.

        Those differ from the arguments if `step` counts on past the end of `episode`, into later episodes.
        """
        firsts = self._first_steps.data
        in_shard = firsts[episode] + step
        episode = bisect.bisect_right(firsts, in_shard) - 1
        step, left = in_shard - firsts[episode], firsts[episode + 1] - in_shard
        row, count = self._first_rows.item(episode) + step, min(len(out), left)
        out["action"][:count] = self._actions[row : row + count]
        out["reward"][:count] = self._rewards[row : row + count]
        if count == left:
            out["ending"][count - 1] = self._endings[episode]
        return episode, step


class StepReader:
    """Reads from the tables of `shards` shards, which `table_of` returns by their number.

    With `keep`, it holds on to every table, and later reads from it need no Python work per step. Otherwise it holds
    those of the latest read.
    """

    def __init__(self, table_of: Callable[[int], StepTable], shards: int, keep: bool):
        self._table_of, self._keep = table_of, keep
        self._kept: set[StepTable] = set()
        self._pointers = np.zeros(shards, np.int64)  # To each kept table, and otherwise 0.
        self._longest = np.zeros(shards, np.int64)  # The longest episode of each table that has been read.

    def read(self, shards: Array, episodes: Array, steps: Array, count: int) -> tuple[Array, Array, Array]:
        """Does what `StepTable.read` does for B places, and reads up to `count` steps from each.

        Returns each place's own episode and step, and what was read as (B, K) of STEP. K is `count`, unless no
        episode of these shards is that long.
        """
        library, pointers = native.library(), self._pointers[shards]
        if not library or np.count_nonzero(pointers) < len(pointers):
            tables = list(map(self._table_of, shards.tolist()))
            pointers = native.addresses(tables)
            self._longest[shards] = [table.longest for table in tables]
            if self._keep:
                self._kept.update(tables)
                self._pointers[shards] = pointers
            else:
                self._kept = set(tables)
        width = 1 if count == 1 else min(count, self._longest[shards].max())
        places, out = np.array([episodes, steps], np.int64), np.zeros((len(shards), width), STEP)
        if library:
            library.read_steps(*map(native.address, (pointers, places)), *out.shape, native.address(out))
        else:
            for i, table in enumerate(tables):
                places[:, i] = table.read(episodes.item(i), steps.item(i), out[i])
        return places[0], places[1], out
