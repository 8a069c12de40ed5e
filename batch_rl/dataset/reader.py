"""`load` and `open_dataset`, and the view of one or more runs that they return."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np

from batch_rl.arguments import Seed, as_switch, check_gamma, check_positive, seeded
from batch_rl.dataset.batches import Batch, SequenceBatch, read_batch, read_sequences
from batch_rl.dataset.episode import Episode
from batch_rl.dataset.subset_names import check_millions, check_share, check_stretch
from batch_rl.dataset.subsets import STRETCHES, Selection, all_episodes, parse_subset
from batch_rl.errors import UserError
from batch_rl.sampling.index import Preload, StepIndex
from batch_rl.sampling.shards import Shards
from batch_rl.storage.compact import shards_to_make
from batch_rl.storage.copies import split_copies
from batch_rl.storage.discovery import PathLike, Paths, find_runs
from batch_rl.storage.faults import by_cause, missing_errors
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, Run, differences
from batch_rl.system.arrays import Array

_FRAME_FIELDS = ("observation_shape", "observation_dtype", "stack_size")
_FOR_OTHER_GAMES = " batch_rl.open_games reads many games together, with the console's 18 actions."
_FOR_OTHER_ACTIONS = (
    "To read both, use batch_rl.open_games, whose batches have the console's 18 actions. To train one agent on both, "
    "log them with Environment.full_action_space = True."
)
_LARGE_BLOCK = 16 << 20  # The bytes that `Dataset.batches` allocates and frees, to make glibc reuse memory.


def load(
    name: PathLike | Iterable[PathLike], subset: str = "all", *, seed: int = 0, preload: Preload = False
) -> "Dataset":
    """Opens one of the datasets that come with batch_rl. `batch-rl datasets` lists them.

    Its episodes' returns, actions and rewards are there at once. Their frames are made when they are first needed,
    and are kept in a cache for next time.

    Example:
        data = batch_rl.load("pong-expert", subset="10%")
        batch = next(data.batches(32, seed=0))
        print(batch.state.shape)  # (32, 84, 84, 4)

    Args:
        name: a name such as "breakout-expert", or a list of one game's. A folder of that name wins, if there is one.
        subset: which steps to keep, as in `Dataset.subset`. Only their frames are made.
        seed: the seed for subsets that choose episodes at random.
        preload: keeps the subset's frames in memory, as in `open_dataset`.
    """
    return _preloaded(open_runs(read_runs(name)).subset(subset, seed), preload)


def open_dataset(
    paths: PathLike | Iterable[PathLike], *, preload: Preload = False, allow_mixed: bool = False
) -> "Dataset":
    """Opens one or more runs as a `Dataset`. It reads no frames, unless they are to be preloaded.

    A run that is still being written gives the shards that it has finished so far. A run beside its copy or
    backup counts once. A compact export opens as it is, and its frames are made when they are first needed.

    Example:
        data = batch_rl.open_dataset("data/Pong")
        batch = next(data.batches(32, seed=0))
        print(batch.state.shape)  # (32, 84, 84, 4)

    Args:
        paths: a run folder, its `replay_logs`, a game's folder of runs, a name that `load` takes, or a list of these.
        preload: True keeps the compressed frames in memory, for file systems on which small reads are slow. "decoded"
            keeps them in a larger form that is several times faster to read. If either does not fit in memory, there is
            a warning and the files are read instead.
        allow_mixed: accept runs that differ in game or settings, if their frames and actions fit together.
    """
    return _preloaded(open_runs(read_runs(paths), allow_mixed=allow_mixed), preload)


def _preloaded(data: "Dataset", preload: Preload) -> "Dataset":
    decoded = isinstance(preload, str) and preload.lower() == "decoded"
    wanted: Preload = "decoded" if decoded else as_switch("preload", preload, others=("'decoded'",))
    if note := data._index.load(wanted, lambda share: None):
        warnings.warn(note, stacklevel=3)
    return data


def read_runs(paths: Paths) -> list[Run]:
    """Returns the runs under `paths` that have a finished shard, without their copies and backups."""
    return split_copies(find_runs(paths, with_data=True), same_scores=False)[0]


def open_runs(runs: Sequence[Run], *, allow_mixed: bool = False, need_frames: bool = True) -> "Dataset":
    check_runs(runs, allow_mixed, need_frames)
    return open_unchecked(runs)


def open_unchecked(runs: Sequence[Run]) -> "Dataset":
    shards = Shards(runs)
    selection = all_episodes(shards)
    return Dataset(StepIndex(shards, selection.ranges()), selection)


def take_subset(data: "Dataset", spec: str, seed: int, *, check_names: bool = True) -> "Dataset":
    """Does the work of `Dataset.subset`. A run that has begun with a subset keeps it, so it skips `check_names`."""
    rng, shards, selection = seeded(seed), data._index.shards, data._selection
    for rule in parse_subset(spec):
        before, selection = selection, rule.select(selection, rng)
        if check_names and rule.text.startswith("million:"):
            check_millions(rule.text, shards.runs, before)
        elif check_names and rule.text.startswith("paper:"):
            check_share(rule.text, shards.runs, before, selection)
        elif check_names and rule.text in STRETCHES:
            check_stretch(rule.text, shards.runs, all_episodes(shards), before, selection)
        if not len(selection.run):
            raise UserError(f"The subset '{spec}' selects none of these {data.num_steps:,} steps.")
    return narrowed(data, selection)


def narrowed(data: "Dataset", selection: Selection) -> "Dataset":
    """Returns a view of `data` with only these steps, which must be among its own."""
    return Dataset(data._index.narrowed(selection.ranges()), selection)


def check_runs(runs: Sequence[Run], allow_mixed: bool, need_frames: bool = True) -> None:
    """Refuses runs that do not belong in one dataset, or lack files. It opens none of them."""
    for run in runs:
        _check_alike(runs[0], run, allow_mixed)
        _check_present(*run, need_frames)


def _check_alike(first: Run, other: Run, allow_mixed: bool) -> None:
    specs = first[1].environment, other[1].environment
    if specs[0] == specs[1]:
        return
    fields = [dataclasses.asdict(spec) for spec in specs]
    both = f"{first[0].root} and {other[0].root}"
    are_atari = specs[0].kind == specs[1].kind == "atari"
    if found := differences(*({name: one[name] for name in _FRAME_FIELDS} for one in fields)):
        raise UserError(f"{both} have different frames ({'; '.join(found)}). Name one at a time.")
    if specs[0].action_ids != specs[1].action_ids:
        fix = _FOR_OTHER_ACTIONS if are_atari else "No agent can learn from both."
        actions = ", and ".join(f"{spec.game} has {' '.join(spec.action_names[:18])}" for spec in specs)
        raise UserError(f"{both} have different actions ({actions}). Name one at a time. {fix}")
    if not allow_mixed:
        together = _FOR_OTHER_GAMES if are_atari and specs[0].game != specs[1].game else ""
        raise UserError(
            f"{both} differ ({'; '.join(differences(*fields)[:3])}). Name one at a time. To read or train on both, "
            f"set allow_mixed=True in open_dataset, open_games or OfflineData.{together}"
        )


def _check_present(folder: RunFolder, manifest: Manifest, need_frames: bool) -> None:
    needed = ["action_ckpt", "reward_ckpt", "meta."]
    if need_frames and not shards_to_make(folder, manifest):
        needed.append("observation_ckpt")
    missing = folder.missing_files(info.index for info in manifest.shards)
    if any(part in path.name for path in missing for part in needed):
        raise UserError(by_cause(folder, missing_errors(missing))[0])


class Dataset:
    """The logged steps of one or more runs, read straight from the compressed files. Get one from `open_dataset`.

    Example:
        data = batch_rl.open_dataset("data/Pong")
        print(data.num_steps, data.num_episodes, data.returns.mean())
        batch = next(data.subset("10%").batches(32, seed=0))
    """

    def __init__(self, index: StepIndex, selection: Selection):
        self._index, self._selection = index, selection

    def __repr__(self) -> str:
        size = f"runs={len(self.runs)}, steps={self.num_steps}, episodes={self.num_episodes}"
        return f"Dataset({self.environment.game!r}, {size}, mean_return={self.returns.mean():.1f})"

    @property
    def environment(self) -> EnvironmentSpec:
        """The game and its settings. If the runs differ (see `allow_mixed`), these are the first run's."""
        return self._index.shards.spec

    @property
    def runs(self) -> list[Path]:
        """The run folders that hold the selected steps."""
        return [self._index.shards.runs[number][0].root for number in np.unique(self._selection.run)]

    @property
    def num_actions(self) -> int:
        return self.environment.num_actions

    @property
    def num_steps(self) -> int:
        return self._index.num_steps

    @property
    def num_episodes(self) -> int:
        return len(self._selection.run)

    @property
    def returns(self) -> Array:
        """Each episode's unclipped score, as (num_episodes,) float64."""
        return self._selection.raw_return.copy()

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
                the ends of each run, and "shards:0-9" those shards. "a+b" is subset b of subset a. docs/datasets.md
                lists the others. One whose name would be untrue of this data is refused.
            seed: the seed for subsets that choose episodes at random.
        """
        return take_subset(self, spec, seed)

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
        return (read_batch(index, index.draw(rng, batch_size), n_step, gamma) for _ in itertools.count())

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
        return (read_sequences(index, index.draw(rng, batch_size), length) for _ in itertools.count())


def step_index(data: Dataset) -> StepIndex:
    """Returns the index behind `data`. This is a function so that the index is not a public part of `Dataset`."""
    return data._index


def selection_of(data: Dataset) -> Selection:
    """Returns the episodes of `data`, and which of their steps it has. Its runs and shards are those of the index."""
    return data._selection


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
        return Episode(self._data._index, range(len(self))[index])
