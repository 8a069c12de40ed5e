"""PyTorch datasets over the result of `open_dataset` or `open_games`. Needs the `torch` extra.

Both have an item per step. The `DataLoader` deals the indices out, so workers never repeat each other.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import numpy as np

from batch_rl.dataset.arguments import Seed, check_gamma, check_positive
from batch_rl.dataset.game_index import GameIndex
from batch_rl.dataset.games import Games, Weights, draws, game_index
from batch_rl.dataset.index import StepIndex
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.dataset.shard import Shard
from batch_rl.dataset.shared import reserve
from batch_rl.errors import UserError, require
from batch_rl.system.arrays import Array

__all__ = ["GameSampler", "SequenceDataset", "TransitionDataset"]

_Base: Any = object if TYPE_CHECKING else require("torch.utils.data", "torch").Dataset


class _StepDataset(_Base):
    def __init__(self, data: Dataset | Games):
        self._data = data
        self._share()

    def __getstate__(self) -> dict[str, Any]:
        """Only a process that is being started can be handed shared memory. Any other copy reserves its own."""
        shelves = [shard.shelf for shard in self._shards] if get_spawning_popen() else []
        return {**self.__dict__, "_shelves": shelves}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shelves = state.pop("_shelves", [])
        self.__dict__.update(state)
        for shard, shelf in zip(self._shards, shelves, strict=False):
            shard.shelf = shelf
        self._share()

    @property
    def _shards(self) -> Sequence[Shard]:
        """Those whose tables the workers share. With many games, each worker has a bounded cache instead."""
        return step_index(self._data).shards if isinstance(self._data, Dataset) else ()

    def _share(self) -> None:
        if shards := [shard for shard in self._shards if not shard.shelf]:
            # Under a limit on address space, each worker keeps tables of its own.
            with contextlib.suppress(OSError):
                for shard, shelf in zip(shards, reserve([s.room_to_share() for s in shards]), strict=True):
                    shard.shelf = shelf

    def __len__(self) -> int:
        return self._data.num_steps

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        positions = np.array(indices)
        if positions.min() < -len(self) or positions.max() >= len(self):
            raise IndexError(f"The dataset has only {len(self)} steps.")
        index = step_index(self._data) if isinstance(self._data, Dataset) else game_index(self._data)
        batch = self._read(index, positions % len(self))
        return [type(batch)(*fields) for fields in zip(*batch, strict=True)]

    def _read(self, index: StepIndex | GameIndex, positions: Array) -> tuple[Array, ...]:
        raise NotImplementedError


class TransitionDataset(_StepDataset):
    """Item i is the transition that starts at step i. A `DataLoader` collates them into a `Batch` of tensors."""

    def __init__(self, data: Dataset | Games, *, n_step: int = 1, gamma: float = 0.99):
        check_positive(n_step=n_step)
        check_gamma(gamma)
        super().__init__(data)
        self._n_step, self._gamma = n_step, gamma

    def _read(self, index: StepIndex | GameIndex, positions: Array) -> tuple[Array, ...]:
        return index.transitions(positions, self._n_step, self._gamma)


class SequenceDataset(_StepDataset):
    """Item i is the window that starts at step i. A `DataLoader` collates them into a `SequenceBatch`."""

    def __init__(self, data: Dataset | Games, length: int):
        check_positive(length=length)
        super().__init__(data)
        self._length = length

    def _read(self, index: StepIndex | GameIndex, positions: Array) -> tuple[Array, ...]:
        return index.sequences(positions, self._length)


class GameSampler:
    """A `DataLoader`'s sampler that draws games by `weights`, as `Games.batches` does. Each epoch has new draws."""

    def __init__(self, games: Games, num_samples: int, *, weights: Weights = "size", seed: Seed = None):
        if not isinstance(games, Games):
            raise UserError(f"GameSampler takes the result of open_games, not {type(games).__name__}.")
        check_positive(num_samples=num_samples)
        self._draws = itertools.chain.from_iterable(map(np.ndarray.tolist, draws(games, 4096, seed, weights)))
        self._count = num_samples

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._draws, self._count)
