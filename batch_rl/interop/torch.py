"""PyTorch datasets over a `batch_rl.Dataset`. Needs the `torch` extra.

Both have an item per step. The `DataLoader` deals the indices out, so workers never repeat each other.
"""

import contextlib
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import numpy as np

from batch_rl.dataset.arguments import check_gamma, check_positive
from batch_rl.dataset.index import StepIndex
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.dataset.shared import reserve
from batch_rl.dataset.views import Batch, SequenceBatch, make_batch, make_sequences
from batch_rl.errors import require
from batch_rl.system.arrays import Array

__all__ = ["SequenceDataset", "TransitionDataset"]

_Base: Any = object if TYPE_CHECKING else require("torch.utils.data", "torch").Dataset


class _StepDataset(_Base):
    def __init__(self, data: Dataset):
        self._data = data
        self._share()

    def __getstate__(self) -> dict[str, Any]:
        """Only a process that is being started can be handed shared memory. Any other copy reserves its own."""
        shelves = [shard.shelf for shard in step_index(self._data).shards] if get_spawning_popen() else []
        return {**self.__dict__, "_shelves": shelves}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shelves = state.pop("_shelves", [])
        self.__dict__.update(state)
        for shard, shelf in zip(step_index(self._data).shards, shelves, strict=False):
            shard.shelf = shelf
        self._share()

    def _share(self) -> None:
        if shards := [shard for shard in step_index(self._data).shards if not shard.shelf]:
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
        batch = self._read(step_index(self._data), positions % len(self))
        return [type(batch)(*fields) for fields in zip(*batch, strict=True)]

    def _read(self, index: StepIndex, positions: Array) -> Batch | SequenceBatch:
        raise NotImplementedError


class TransitionDataset(_StepDataset):
    """Item i is the transition that starts at step i. A `DataLoader` collates them into a `Batch` of tensors."""

    def __init__(self, data: Dataset, *, n_step: int = 1, gamma: float = 0.99):
        check_positive(n_step=n_step)
        check_gamma(gamma)
        super().__init__(data)
        self._n_step, self._gamma = n_step, gamma

    def _read(self, index: StepIndex, positions: Array) -> Batch:
        transitions = index.gather(positions, self._n_step, self._gamma).result()
        return make_batch(transitions, self._data.environment.stack_size)


class SequenceDataset(_StepDataset):
    """Item i is the window that starts at step i. A `DataLoader` collates them into a `SequenceBatch`."""

    def __init__(self, data: Dataset, length: int):
        check_positive(length=length)
        super().__init__(data)
        self._length = length

    def _read(self, index: StepIndex, positions: Array) -> SequenceBatch:
        return make_sequences(index.locate(positions), self._length)
