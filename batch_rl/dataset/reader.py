"""`open_dataset`, and the view of one or more runs that it returns."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, overload

import numpy as np

from batch_rl.dataset.arguments import Seed, as_switch, check_gamma, check_positive, seeded
from batch_rl.dataset.copies import find_copies
from batch_rl.dataset.discovery import PathLike, Paths, find_data
from batch_rl.dataset.faults import by_cause, missing_errors
from batch_rl.dataset.index import Run, StepIndex
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import EnvironmentSpec, Manifest, differences
from batch_rl.dataset.shard import Shard, StoredEpisode
from batch_rl.dataset.subsets import STRETCHES, Selection, concatenate, parse_subset
from batch_rl.dataset.views import Batch, Episode, SequenceBatch
from batch_rl.errors import UserError
from batch_rl.frames.tiles import NoRoom
from batch_rl.system.arrays import Array

Preload = bool | Literal["decoded"]

# Without these in common, two runs cannot share a batch.
_SHAPE_FIELDS = ("observation_shape", "observation_dtype", "stack_size", "action_ids")
_LARGE_BLOCK = 16 << 20  # The bytes that `Dataset.batches` allocates and frees, to make glibc reuse memory.
_SHARDS_IN_2019 = 50  # The number of complete shards in a run of the 2019 dataset.


def open_dataset(
    paths: PathLike | Iterable[PathLike], *, preload: Preload = False, allow_mixed: bool = False
) -> "Dataset":
    """Opens one or more runs as a `Dataset`. It reads no frames, unless they are to be preloaded.

    A run that is still being written gives the shards that it has finished so far. A run beside its copy or
    backup counts once.

    Example:
        data = batch_rl.open_dataset("data/Pong")
        batch = next(data.batches(32, seed=0))
        print(batch.state.shape)  # (32, 84, 84, 4)

    Args:
        paths: a run folder, its `replay_logs`, a game's folder of runs, or a list of these.
        preload: True keeps the compressed frames in memory, for file systems on which small reads are slow. "decoded"
            keeps them in a larger form that is several times faster to read. If that does not fit in memory, there is
            a warning and the files are read instead.
        allow_mixed: accept runs that differ in game or settings, if their frames and actions fit together.
    """
    data = open_runs(read_runs(paths), allow_mixed=allow_mixed)
    if isinstance(preload, str) and preload.lower() == "decoded":
        try:
            data._index.decode(lambda share: None)
        except NoRoom as reason:
            warnings.warn(f"The data is read from its files, and not decoded, since {reason}.", stacklevel=2)
    elif as_switch("preload", preload, others=("'decoded'",)):
        data._index.preload()
    return data


def read_runs(paths: Paths) -> list[Run]:
    """Returns the runs under `paths` that have a finished shard, without their copies and backups."""
    runs = find_data(paths)
    copies = find_copies(runs, same_scores=False)
    return [run for run in runs if run[0] not in copies]


def open_runs(runs: Sequence[Run], *, allow_mixed: bool = False, need_frames: bool = True) -> "Dataset":
    check_runs(runs, allow_mixed, need_frames)
    return open_unchecked(runs)


def open_unchecked(runs: Sequence[Run]) -> "Dataset":
    shards: list[Shard] = []
    parts = []
    for number, (folder, manifest) in enumerate(runs):
        for info in manifest.shards:
            shard = Shard(folder, manifest, info)
            table = shard.table
            zeros = np.zeros(info.episodes, np.int32)
            parts.append(
                Selection(
                    run=zeros + number,
                    shard=zeros + len(shards),
                    shard_index=zeros + info.index,
                    episode=np.arange(info.episodes),
                    start=zeros,
                    stop=table.length,
                    stream_row=info.first_row + table.first_row,
                    raw_return=table.raw_return,
                )
            )
            shards.append(shard)
    return Dataset(StepIndex(runs, shards, concatenate(parts)))


def check_runs(runs: Sequence[Run], allow_mixed: bool, need_frames: bool = True) -> None:
    """Refuses runs that do not belong in one dataset, or lack files. It opens none of them."""
    for run in runs:
        _check_alike(runs[0], run, allow_mixed)
        _check_present(*run, need_frames)


def _check_alike(first: Run, other: Run, allow_mixed: bool) -> None:
    specs = [dataclasses.asdict(manifest.environment) for _, manifest in (first, other)]
    if allow_mixed:
        specs = [{name: spec[name] for name in _SHAPE_FIELDS} for spec in specs]
    if found := differences(*specs):
        fix = (
            ""
            if allow_mixed
            else ". To read or train on both, set allow_mixed=True in open_dataset, open_games or OfflineData"
        )
        if not allow_mixed and specs[0]["game"] != specs[1]["game"]:
            fix += ". batch_rl.open_games reads many games together"
        raise UserError(
            f"{first[0].root} and {other[0].root} differ ({'; '.join(found[:3])}). Name one at a time{fix}."
        )


def _check_present(folder: RunFolder, manifest: Manifest, need_frames: bool) -> None:
    needed = ("action_ckpt", "reward_ckpt", "meta.", *["observation_ckpt"] * need_frames)
    missing = folder.missing_files(info.index for info in manifest.shards)
    if any(part in path.name for path in missing for part in needed):
        raise UserError(by_cause(folder, missing_errors(missing))[0])


def _check_whole(stretch: str, folder: RunFolder, manifest: Manifest) -> None:
    """Checks that a run is complete enough for the subset "mixed", "medium" or "expert".

    Those names promise a level of play, and select it by position in the run. So a run with gaps is refused, and an
    unfinished one gets a warning.
    """
    if manifest.num_rows > sum(shard.rows for shard in manifest.shards):
        raise UserError(
            f"'{stretch}' is a stretch of a whole run, and {folder.root} has only some of its shards. Name "
            "them: d4rl-atari's mixed, medium and expert are shards:1, shards:10 and shards:50."
        )
    # Only the 2019 data lacks a ROM hash.
    from_2019 = manifest.environment.kind == "atari" and manifest.environment.rom_md5 is None
    planned = _SHARDS_IN_2019 if from_2019 else manifest.planned_iterations or 0
    if (finished := manifest.shards[-1].index + 1) < planned:
        warnings.warn(
            f"{folder.root} has only {finished} of its {planned} shards. '{stretch}' is scaled to those, "
            "so it holds earlier play than in the whole run.",
            stacklevel=3,
        )


def _check_skilled(spec: str, selected: Selection, whole: Selection) -> None:
    """Warns if the "expert" subset, which is simply the end of a run, scores little better than the run's start."""
    early = parse_subset("first:5%")[0](whole, seeded(0)).raw_return
    if (mean := selected.raw_return.mean()) <= early.mean() + early.std():
        warnings.warn(
            f"The subset '{spec}' has a mean return of {mean:,.1f}, against {early.mean():,.1f} at the start of "
            "the data. Its agent has learned little while it played, so it is much like the rest.",
            stacklevel=3,
        )


class Dataset:
    """The logged steps of one or more runs, read straight from the compressed files. Get one from `open_dataset`.

    Example:
        data = batch_rl.open_dataset("data/Pong")
        print(data.num_steps, data.num_episodes, data.returns.mean())
        batch = next(data.subset("10%").batches(32, seed=0))
    """

    def __init__(self, index: StepIndex):
        self._index = index

    def __repr__(self) -> str:
        size = f"runs={len(self.runs)}, steps={self.num_steps}, episodes={self.num_episodes}"
        return f"Dataset({self.environment.game!r}, {size}, mean_return={self.returns.mean():.4g})"

    @property
    def environment(self) -> EnvironmentSpec:
        """The game and its settings. If the runs differ (see `allow_mixed`), these are the first run's."""
        return self._index.runs[0][1].environment

    @property
    def runs(self) -> list[Path]:
        """The run folders that hold the selected steps."""
        return [self._index.runs[number][0].root for number in np.unique(self._index.selection.run)]

    @property
    def num_actions(self) -> int:
        return self.environment.num_actions

    @property
    def num_steps(self) -> int:
        return self._index.num_steps

    @property
    def num_episodes(self) -> int:
        return len(self._index.selection.run)

    @property
    def returns(self) -> Array:
        """Each episode's unclipped score, as (num_episodes,) float64."""
        return self._index.selection.raw_return.copy()

    @property
    def episodes(self) -> Sequence[Episode]:
        """The selected episodes, as a sequence that loads each on demand, as in `data.episodes[0]`."""
        return _Episodes(self)

    def subset(self, spec: str, seed: int = 0) -> "Dataset":
        """Returns a `Dataset` that is a view of some of these steps. It copies no data.

        Example:
            best_of_late = data.subset("last:50%+top:10%")

        Args:
            spec: which steps to keep. "10%" is random episodes, "top:5%" the best ones, "first:20%" and "last:10%"
                the ends of each run, and "shards:0-9" those shards. "a+b" is subset b of subset a. docs/reading.md
                lists the others.
            seed: the seed for subsets that choose episodes at random.
        """
        rng = seeded(seed)
        selection, rules = self._index.selection, parse_subset(spec)
        for folder, manifest in self._index.runs if any(name in spec.lower() for name in STRETCHES) else ():
            _check_whole(spec, folder, manifest)
        for rule in rules:
            selection = rule(selection, rng)
            if not len(selection.run):
                raise UserError(f"The subset '{spec}' selects none of these {self.num_steps:,} steps.")
        if "expert" in spec.lower():
            _check_skilled(spec, selection, self._index.selection)
        return Dataset(self._index.narrowed(selection))

    def batches(
        self, batch_size: int = 32, seed: Seed = None, *, n_step: int = 1, gamma: float = 0.99
    ) -> Iterator[Batch]:
        """Returns an endless iterator of `Batch`. Transitions are drawn uniformly over the steps, with replacement.

        Example:
            batch = next(data.batches(32, seed=0, n_step=3))
            print(batch.state.shape, batch.reward.shape)  # (32, 84, 84, 4) (32,)

        Args:
            batch_size: the number of transitions in a batch.
            seed: an integer or a numpy Generator. None gives different batches each time.
            n_step: the number of steps that a transition spans, unless its episode ends first.
            gamma: the discount factor, for `batch.reward` and `batch.discount`.
        """
        check_positive(batch_size=batch_size, n_step=n_step)
        check_gamma(gamma)
        rng, index = seeded(seed), self._index
        # Once glibc has seen a block of this size freed, it stops handing a batch's pages back to the system each time.
        np.empty(_LARGE_BLOCK, np.uint8)
        return (index.transitions(index.draw(rng, batch_size), n_step, gamma) for _ in itertools.count())

    def sequences(self, length: int, batch_size: int = 32, seed: Seed = None) -> Iterator[SequenceBatch]:
        """Returns an endless iterator of `SequenceBatch`. Each window of steps starts at a uniformly drawn step.

        Example:
            windows = next(data.sequences(length=30, batch_size=8, seed=0))
            print(windows.state.shape, windows.mask.shape)  # (8, 30, 84, 84, 4) (8, 30)

        Args:
            length: the number of steps in a window. A window that reaches its episode's end is padded.
            batch_size: the number of windows in a batch.
            seed: an integer or a numpy Generator. None gives different batches each time.
        """
        check_positive(length=length, batch_size=batch_size)
        rng, index = seeded(seed), self._index
        return (index.sequences(index.draw(rng, batch_size), length) for _ in itertools.count())


def step_index(data: Dataset) -> StepIndex:
    """Returns the index behind `data`. This is a function so that the index is not a public part of `Dataset`."""
    return data._index


class _Episodes(Sequence[Episode]):
    def __init__(self, data: Dataset):
        self._data = data

    def __len__(self) -> int:
        return self._data.num_episodes

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no episode {index}: the dataset has {len(self)}.")
        rows = self._data._index.selection
        stored = StoredEpisode(self._data._index.shards[rows.shard[index]], int(rows.episode[index]))
        return Episode(stored, int(rows.start[index]), int(rows.stop[index]))
