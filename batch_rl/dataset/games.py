"""`open_games`: many Atari games as one dataset."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from batch_rl.arguments import Seed, check_gamma, check_positive, seeded
from batch_rl.dataset.batches import GameBatch, GameSequenceBatch, read_game_batch, read_game_sequences
from batch_rl.dataset.reader import Dataset, check_runs, open_unchecked, read_runs, selection_of
from batch_rl.dataset.subsets import parse_subset
from batch_rl.errors import UserError, suggest
from batch_rl.sampling.index import Ranges, StepIndex
from batch_rl.sampling.shards import Shards
from batch_rl.storage.discovery import PathLike, named_folder, subfolders
from batch_rl.storage.manifest import NUM_ALE_ACTIONS, Run, differences
from batch_rl.system.arrays import Array

Weights = Literal["size", "equal"] | Mapping[str, float] | Sequence[float]


def open_games(
    root: PathLike | Iterable[PathLike],
    games: str | Iterable[str] | None = None,
    *,
    allow_mixed: bool = False,
    cache_gb: float = 2.0,
) -> "Games":
    """Opens the Atari runs under `root` as one dataset. It reads their manifests, and nothing else yet.

    Example:
        games = batch_rl.open_games("data", ["Pong", "Breakout"])
        batch = next(games.batches(32, seed=0, weights="equal"))
        print(games.names[batch.game[0]])

    Args:
        root: a folder of runs, such as the `ROOT/GAME/SEED` that a launch or a pull writes. It may also be a list of
            folders, or of names that `load` takes.
        games: the games' names, in the order that `batch.game` indexes. None takes all, in alphabetical order.
        allow_mixed: accept runs of one game that differ in their settings.
        cache_gb: about how much memory to spend on the actions, rewards and offsets of shards that have been read.
    """
    if isinstance(cache_gb, str) or not 0 < cache_gb < math.inf:
        raise UserError(f"cache_gb must be a number above 0, not {cache_gb!r}.")
    tops = [named_folder(path) for path in ([root] if isinstance(root, str | os.PathLike) else root)]
    asked = None if games is None else [*map(str, games.split(",") if isinstance(games, str) else games)]
    if asked == []:
        raise UserError("games is empty. Name some, such as ['Pong', 'Breakout'], or pass None for all.")
    by_game: dict[str, list[Run]] = {}
    for run in read_runs([folder for top in tops for folder in _folders_of(asked, top)]):
        by_game.setdefault(run[1].environment.game, []).append(run)
    where = tops[0] if len(tops) == 1 else "This data"
    names = (
        list(dict.fromkeys(find_game(name, by_game, where) for name in asked)) if asked else sorted(by_game)
    )
    for name in names:
        # Actions become ALE's ids, so a game's runs need not agree on theirs.
        check_runs([_without_actions(run) for run in by_game[name]], allow_mixed)
        _check_fits(by_game[names[0]][0], by_game[name][0])
    shards = Shards([run for name in names for run in by_game[name]], cache_gb * 1e9)
    index = StepIndex(shards, _whole_shards(shards, names), ale_actions=True)
    return Games(index, {name: by_game[name] for name in names}, subsets=[])


def _folders_of(games: list[str] | None, top: Path) -> list[Path]:
    """Returns the games' own folders if each has one, so that the other games' manifests need not be read."""
    folders = {spelling(folder.name): folder for folder in subfolders(top)}
    own = [folders.get(spelling(name), top) for name in games] if games else [top]
    return [top] if top in own else own


def _whole_shards(shards: Shards, names: list[str]) -> Ranges:
    games = np.array([names.index(manifest.environment.game) for _, manifest in shards.runs])
    zeros, steps = np.zeros(len(shards), np.int32), np.array([info.steps for info in shards.infos])
    return Ranges(games[shards.run_of], shard=np.arange(len(shards)), episode=zeros, start=zeros, stop=steps)


def spelling(game: str) -> str:
    """Reduces a game's name to a form for comparing. MsPacman, ms_pacman and ALE/MsPacman-v5 all give "mspacman"."""
    return re.sub(r"^ale/|(noframeskip)?-v\d$|[\s_.'*-]", "", game.strip().lower())


def find_game(typed: str, names: Iterable[str], where: object) -> str:
    known = {spelling(name): name for name in names}
    if spelling(typed) not in known:
        hint = suggest(typed, known.values()) or f" It has {', '.join(sorted(known.values()))}."
        raise UserError(f"{where} has no game called {typed!r}.{hint}")
    return known[spelling(typed)]


def _without_actions(run: Run) -> Run:
    folder, manifest = run
    spec = dataclasses.replace(manifest.environment, action_ids=(), action_names=())
    return folder, dataclasses.replace(manifest, environment=spec)


def _check_fits(first: Run, other: Run) -> None:
    folder, specs = other[0], [run[1].environment for run in (first, other)]
    if specs[1].kind != "atari":
        raise UserError(f"{folder.root} is of {specs[1].game}, which is no Atari game. Name the games.")
    if found := differences(*({"frames": s.observation_shape, "stack_size": s.stack_size} for s in specs)):
        raise UserError(
            f"{first[0].root} and {folder.root} cannot share a batch ({'; '.join(found)}). Name games that agree."
        )


class Games:
    """The logged steps of many Atari games. Get one from `open_games`.

    Actions in its batches are ALE's 18 ids, whatever set a game was logged with. Iterating gives the games' names.

    Example:
        games = batch_rl.open_games("data")
        for name in games:
            print(name, games[name].returns.mean())
    """

    def __init__(self, index: StepIndex, runs: Mapping[str, list[Run]], subsets: list[tuple[str, int]]):
        self._index, self._runs, self._subsets = index, runs, subsets

    def __repr__(self) -> str:
        return f"Games(games={len(self.names)}, steps={self.num_steps}, episodes={self.num_episodes})"

    def __getitem__(self, name: str) -> Dataset:
        """Returns one game as a `Dataset`, as in `games["Pong"]`, with the same subsets applied.

        Its actions are indices into the game's own action set, and not ALE's 18 ids.
        """
        runs = self._runs[find_game(str(name), self.names, "This dataset")]
        if len({manifest.environment.action_ids for _, manifest in runs}) > 1:
            raise UserError(
                f"The runs of {name} have different action sets, so they are no one Dataset. Draw batches from the "
                f"games themselves, or open one run, as in open_dataset({str(runs[0][0].root)!r})."
            )
        return self._selected(runs)

    def _selected(self, runs: Sequence[Run]) -> Dataset:
        data = open_unchecked(runs)
        for spec, seed in self._subsets:
            data = data.subset(spec, seed)
        return data

    def __len__(self) -> int:
        """Returns the number of games."""
        return len(self._runs)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    @property
    def names(self) -> list[str]:
        """The games' names, which `batch.game` indexes."""
        return list(self._runs)

    @property
    def num_actions(self) -> int:
        return NUM_ALE_ACTIONS

    @property
    def num_steps(self) -> int:
        return self._index.num_steps

    @property
    def num_episodes(self) -> int:
        if self._subsets:  # Then each range is of one episode, and not a whole shard.
            return len(self._index.ranges.game)
        return sum(info.episodes for info in self._index.shards.infos)

    def subset(self, spec: str, seed: int = 0) -> "Games":
        """Returns a view with the same subset taken of each game. It reads every shard's list of episodes once.

        Example:
            small = games.subset("10%", seed=0)

        Args:
            spec: which steps to keep, written as for `Dataset.subset`.
            seed: the seed for subsets that choose episodes at random.
        """
        if not parse_subset(spec):
            return self
        parts, first_shard = [], 0
        for game, (name, runs) in enumerate(self._runs.items()):
            try:
                parts.append(selection_of(self._selected(runs).subset(spec, seed)).ranges(game, first_shard))
            except UserError as error:
                raise UserError(f"{name}: {error}") from None
            first_shard += sum(len(manifest.shards) for _, manifest in runs)
        ranges = Ranges(*map(np.concatenate, zip(*parts, strict=True)))
        return Games(self._index.narrowed(ranges), self._runs, [*self._subsets, (spec, seed)])

    def batches(
        self,
        batch_size: int = 32,
        seed: Seed = None,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        weights: Weights = "size",
    ) -> Iterator[GameBatch]:
        """Returns an endless iterator of `GameBatch`. Each transition draws a game, and then one of its steps.

        Example:
            batch = next(games.batches(32, seed=0, weights={"Pong": 1, "Breakout": 3}))
            print(batch.state.shape, batch.game.shape)  # (32, 84, 84, 4) (32,)

        Args:
            batch_size: the number of transitions in a batch.
            seed: an integer or a numpy Generator. None gives different batches each time.
            n_step: the number of steps that a transition spans, unless its episode ends first.
            gamma: the discount factor, for `batch.reward` and `batch.discount`.
            weights: how often each game is drawn. "size" is in proportion to its steps, and "equal" is the same for
                all. A dict gives a weight for each name, and a list gives them in the order of `names`.
        """
        check_positive(batch_size=batch_size, n_step=n_step)
        check_gamma(gamma)
        draws = self._draws(batch_size, seed, weights)
        return (read_game_batch(self._index, positions, n_step, gamma) for positions in draws)

    def sequences(
        self, length: int, batch_size: int = 32, seed: Seed = None, *, weights: Weights = "size"
    ) -> Iterator[GameSequenceBatch]:
        """Returns an endless iterator of `GameSequenceBatch`, whose windows start at steps drawn as in `batches`.

        Example:
            windows = next(games.sequences(length=30, batch_size=8, seed=0))
            print(windows.state.shape, windows.game.shape)  # (8, 30, 84, 84, 4) (8,)

        Args:
            length: the number of steps in a window. A window that reaches its episode's end is padded.
            batch_size: the number of windows in a batch.
            seed: an integer or a numpy Generator. None gives different batches each time.
            weights: how often each game is drawn, as in `batches`.
        """
        check_positive(length=length, batch_size=batch_size)
        draws = self._draws(batch_size, seed, weights)
        return (read_game_sequences(self._index, positions, length) for positions in draws)

    def _draws(self, count: int, seed: Seed, weights: Weights) -> Iterator[Array]:
        """Returns an endless iterator of arrays, each with the positions in the index of `count` random steps."""
        rng, shares = seeded(seed), game_shares(self, weights)
        return (self._index.draw(rng, count, shares) for _ in itertools.count())


def game_index(games: Games) -> StepIndex:
    """Returns the index behind `games`. This is a function so that the index is not a public part of `Games`."""
    return games._index


def game_shares(games: Games, weights: Weights) -> Array:
    """Returns each game's chance of being drawn, given the `weights` of `Games.batches`."""
    names = games.names
    given: object = weights
    if isinstance(weights, str):
        given = {"size": game_index(games).game_sizes, "equal": [1] * len(names)}.get(weights.lower())
    elif isinstance(weights, Mapping):
        named = {find_game(str(name), names, "This dataset"): weight for name, weight in weights.items()}
        if lacking := [name for name in names if name not in named]:
            raise UserError(f"weights has none for {', '.join(lacking[:5])}. Give each game one, even 0.")
        given = [named[name] for name in names]
    values = np.asarray(given)
    valid = values.dtype.kind in "iuf" and values.shape == (len(names),)
    if not (valid and values.min() >= 0 and 0 < values.sum() < np.inf):
        raise UserError(
            f"weights must be 'size', 'equal', or a number of at least 0 for each of the {len(names)} games, "
            f"not {repr(weights)[:60]}."
        )
    return values / values.sum()
