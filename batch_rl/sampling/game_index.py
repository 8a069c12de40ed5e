"""The index behind `Games`.

A dataset of all games has tens of millions of episodes. So this index lists only shards, and reads a shard's list of
episodes when a step is first drawn from it. A subset is listed episode by episode.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batch_rl.sampling.gather import Gather
from batch_rl.sampling.index import Run, StepIndex, Window
from batch_rl.sampling.views import GameBatch, GameSequenceBatch, make_batch, make_sequences
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array

_WHOLE_SHARD = -1  # In `GameSteps.episode`, this marks an entry that covers all of a shard's episodes.
# Estimates of the memory that a shard takes once it has been sampled. The cost per episode is its final frame.
_BYTES_PER_ROW, _BYTES_PER_EPISODE = 3.5, 400


class GameSteps(NamedTuple):
    """One game's selected steps. The arrays have an entry per stretch: a whole shard, or a part of one episode."""

    runs: Sequence[Run]
    episodes: int
    shard: Array  # The shard's position among those of all the game's runs.
    episode: Array
    start: Array
    ends: Array  # How many steps this stretch and those before it have.

    @classmethod
    def of_all(cls, runs: Sequence[Run]) -> "GameSteps":
        infos = [info for _, manifest in runs for info in manifest.shards]
        numbers, ends = np.arange(len(infos)), np.cumsum([info.steps for info in infos])
        return cls(
            runs, sum(i.episodes for i in infos), numbers, 0 * numbers + _WHOLE_SHARD, 0 * numbers, ends
        )

    @classmethod
    def of_selection(cls, index: StepIndex) -> "GameSteps":
        rows = index.selection
        shard, episode, start = (column.astype(np.int32) for column in (rows.shard, rows.episode, rows.start))
        return cls(index.runs, len(shard), shard, episode, start, np.cumsum(rows.steps))


class GameIndex:
    """Numbers the selected steps of all the games from 0, and caches the most recently read shards."""

    def __init__(self, games: Sequence[GameSteps], cache_bytes: float):
        self.games, self.cache_bytes = games, cache_bytes
        self.sizes = np.array([game.ends[-1] for game in games], np.int64)
        self._firsts = np.cumsum(self.sizes) - self.sizes
        self._places = [[(*run, info) for run in game.runs for info in run[1].shards] for game in games]
        costs = [
            info.rows * _BYTES_PER_ROW + info.episodes * _BYTES_PER_EPISODE
            for places in self._places
            for _, _, info in places
        ]
        self._open = functools.lru_cache(max(1, int(cache_bytes / np.mean(costs))))(self._open_shard)

    def __reduce__(self) -> tuple[Any, ...]:
        return GameIndex, (self.games, self.cache_bytes)

    def _open_shard(self, game: int, number: int) -> tuple[Shard, Array]:
        shard = Shard(*self._places[game][number])
        return shard, np.cumsum(shard.table.length)

    def draw(self, rng: np.random.Generator, count: int, shares: Array) -> Array:
        games = rng.choice(len(shares), count, p=shares)
        return self._firsts[games] + rng.integers(self.sizes[games])

    def transitions(self, positions: Array, horizon: int, gamma: float) -> GameBatch:
        games, windows = self._locate(positions)
        spec = windows[0][0].spec
        found = Gather(spec, len(windows), lambda i: windows[i][:2], horizon, gamma).result()
        batch = make_batch(found, spec.stack_size)
        _to_ale_ids(batch.action[:, None], windows)
        return GameBatch(*batch, games)

    def sequences(self, positions: Array, length: int) -> GameSequenceBatch:
        games, windows = self._locate(positions)
        batch = make_sequences(windows, length)
        _to_ale_ids(batch.action, windows)
        batch.action[~batch.mask] = 0
        return GameSequenceBatch(**batch._asdict(), game=games)

    def _locate(self, positions: Array) -> tuple[Array, list[Window]]:
        games = (self._firsts.searchsorted(positions, side="right") - 1).astype(np.int32)
        return games, list(map(self._window, games.tolist(), (positions - self._firsts[games]).tolist()))

    def _window(self, number: int, position: int) -> Window:
        game = self.games[number]
        row, step, steps = _find(game.ends, position)
        shard, episode_ends = self._open(number, game.shard.item(row))
        episode, start = game.episode.item(row), game.start.item(row)
        if episode == _WHOLE_SHARD:
            episode, step, steps = _find(episode_ends, step)
        return StoredEpisode(shard, episode), start + step, start + steps


def _find(ends: Array, position: int) -> tuple[int, int, int]:
    """Finds `position` among consecutive stretches that end at `ends`.

    Returns the index of its stretch, its offset in that stretch, and the stretch's length.
    """
    number = int(ends.searchsorted(position, side="right"))
    first = ends.item(number - 1) if number else 0
    return number, position - first, ends.item(number) - first


def _to_ale_ids(actions: Array, windows: Sequence[Window]) -> None:
    for row, (episode, _, _) in zip(actions, windows, strict=True):
        row[:] = np.take(episode.spec.action_ids, row)
