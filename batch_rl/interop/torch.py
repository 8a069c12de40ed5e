"""PyTorch datasets over a `batch_rl.Dataset`. Needs the `torch` extra.

Both have an item per step. The `DataLoader` deals the indices out, so workers never repeat each other.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batch_rl.dataset.arguments import check_gamma, check_positive
from batch_rl.dataset.index import StepIndex
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.dataset.shared import SharedTables
from batch_rl.dataset.views import Batch, SequenceBatch, make_batch, make_sequences
from batch_rl.errors import require
from batch_rl.system.arrays import Array

__all__ = ["SequenceDataset", "TransitionDataset"]

_Base: Any = object if TYPE_CHECKING else require("torch.utils.data", "torch").Dataset


class _StepDataset(_Base):
    def __init__(self, data: Dataset):
        self._data = data
        self._shared = SharedTables([shard.room_to_share() for shard in step_index(data).shards])
        self._share()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._share()

    def _share(self) -> None:
        for number, shard in enumerate(step_index(self._data).shards):
            shard.shelf = shard.shelf or self._shared.shelf(number)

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
