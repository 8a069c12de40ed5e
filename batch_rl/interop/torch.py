"""PyTorch datasets over the result of `open_dataset` or `open_games`. They need the `torch` extra.

Each dataset has one item per step. The `DataLoader` hands out the indices, so workers never repeat each other.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batch_rl.arguments import Seed, check_at_least, check_gamma, check_positive, seeded
from batch_rl.dataset.batches import read_batch, read_game_batch, read_game_sequences, read_sequences
from batch_rl.dataset.games import Games, Weights, game_index, game_shares
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.errors import UserError, require
from batch_rl.sampling.index import StepIndex
from batch_rl.system.arrays import Array

__all__ = ["GameSampler", "SequenceDataset", "TransitionDataset"]

_Base: Any = object if TYPE_CHECKING else require("torch.utils.data", "torch").Dataset
_Sampler: Any = object if TYPE_CHECKING else require("torch.utils.data", "torch").Sampler
_DRAWN_AT_ONCE = 4096


class _StepDataset(_Base):
    def __init__(self, data: Dataset | Games, read: Callable[[StepIndex, Array], tuple[Array, ...]]):
        self._index = step_index(data) if isinstance(data, Dataset) else game_index(data)
        self._index.make_frames()  # Here it has all cores, and is done once for all workers.
        self._index.shards.share()
        self._read = read

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._index.shards.share()  # A copy that is not a worker has got no shared memory, and may start workers.

    def __len__(self) -> int:
        return self._index.num_steps

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        positions = np.array(indices)
        if positions.min() < -len(self) or positions.max() >= len(self):
            raise IndexError(f"The dataset has only {len(self)} steps.")
        batch = self._read(self._index, positions % len(self))
        return [type(batch)(*fields) for fields in zip(*batch, strict=True)]


class TransitionDataset(_StepDataset):
    """A PyTorch dataset whose item i is the transition that starts at step i.

    A `DataLoader` collates the items into a `Batch` of tensors, or a `GameBatch` for the result of `open_games`.

    Example:
        steps = TransitionDataset(batch_rl.open_dataset("data/Pong/1"))
        for batch in DataLoader(steps, batch_size=32, shuffle=True):
            print(batch.state.shape, batch.action.shape)  # (32, 84, 84, 4) and (32,)

    Args:
        data: the result of `open_dataset` or `open_games`.
        n_step: how many steps a transition spans. It spans fewer where its episode ends first.
        gamma: the discount with which the rewards of those steps are summed.
    """

    def __init__(self, data: Dataset | Games, *, n_step: int = 1, gamma: float = 0.99):
        check_positive(n_step=n_step)
        check_gamma(gamma)
        read = read_game_batch if isinstance(data, Games) else read_batch
        super().__init__(data, functools.partial(read, n_step=n_step, gamma=gamma))


class SequenceDataset(_StepDataset):
    """A PyTorch dataset whose item i is the window of consecutive steps that starts at step i.

    A `DataLoader` collates the items into a `SequenceBatch` of tensors, or a `GameSequenceBatch` for the result of
    `open_games`.

    Example:
        windows = SequenceDataset(batch_rl.open_dataset("data/Pong/1"), length=30)
        for batch in DataLoader(windows, batch_size=8, shuffle=True):
            print(batch.state.shape, batch.mask.shape)  # (8, 30, 84, 84, 4) and (8, 30)

    Args:
        data: the result of `open_dataset` or `open_games`.
        length: the number of steps in a window. Those past the episode's end are zeros, with a False `mask`.
    """

    def __init__(self, data: Dataset | Games, length: int):
        check_positive(length=length)
        read = read_game_sequences if isinstance(data, Games) else read_sequences
        super().__init__(data, functools.partial(read, length=length))


class GameSampler(_Sampler):
    """A `DataLoader` sampler that draws a game by `weights` and then one of its steps, as `Games.batches` does.

    Each rank of a distributed program draws its own steps, even with the same seed.

    Example:
        games = batch_rl.open_games("data")
        sampler = GameSampler(games, num_samples=32_000, weights="equal")
        loader = DataLoader(TransitionDataset(games), batch_size=32, sampler=sampler)

    Args:
        games: the result of `open_games`, which the loader's dataset must also be built on.
        num_samples: how many indices an epoch has on each rank. They are drawn with replacement, and anew each epoch.
        weights: how often each game is drawn: by its "size" in steps, "equal", or by a number for each name.
        seed: seeds the draws. With None they differ every time.
        rank: this process's rank. None asks `torch.distributed`, and is 0 without a process group.
    """

    def __init__(
        self,
        games: Games,
        num_samples: int,
        *,
        weights: Weights = "size",
        seed: Seed = None,
        rank: int | None = None,
    ):
        if not isinstance(games, Games):
            raise UserError(f"GameSampler takes the result of open_games, not {type(games).__name__}.")
        check_positive(num_samples=num_samples)
        check_at_least(0, rank=rank or 0)
        self._index, self._shares = game_index(games), game_shares(games, weights)
        self._count, self._rank = num_samples, rank
        self._seed = int(seeded(seed).integers(2**63))
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass draw the steps of this epoch. Otherwise the passes are epochs 0, 1, 2 and so on."""
        check_at_least(0, epoch=epoch)
        self._epoch = epoch

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        # The rank is looked up now, since a sampler may be built before its process joins the group.
        rank = _own_rank() if self._rank is None else self._rank
        rng = np.random.default_rng([self._seed, rank, self._epoch])
        self._epoch += 1
        for done in range(0, self._count, _DRAWN_AT_ONCE):
            yield from self._index.draw(rng, min(_DRAWN_AT_ONCE, self._count - done), self._shares).tolist()


def _own_rank() -> int:
    distributed = require("torch.distributed", "torch")
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
