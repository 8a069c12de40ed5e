"""An episode, as users get it from a dataset."""

from functools import cached_property

import numpy as np

from batch_rl.sampling.index import StepIndex
from batch_rl.storage.shard import StoredEpisode
from batch_rl.system.arrays import Array


class Episode:
    """One episode of T = len(episode) steps, or the part of it that a subset kept. Get one from `Dataset.episodes`.

    Frames are decompressed when `observations` is first read, or made then if the dataset is stored without them.

    Example:
        episode = batch_rl.open_dataset("data/Pong").episodes[0]
        print(episode.observations.shape, episode.actions.shape)  # (T + 1, 84, 84) and (T,)
    """

    def __init__(self, index: StepIndex, place: int):
        _, self._shard, number, start, stop = (column.item(place) for column in index.ranges)
        self._index, self._place = index, place
        self._stored = StoredEpisode(index.shards.open(self._shard), number)
        self._steps = slice(start, stop)

    def __len__(self) -> int:
        return self._steps.stop - self._steps.start

    def __repr__(self) -> str:
        return f"Episode(steps={len(self)}, raw_return={self.raw_return:g}, truncated={self.truncated})"

    @cached_property
    def observations(self) -> Array:
        """The unstacked frames, from the first to the one after the last action, as (T + 1, *frame)."""
        first = self._steps.start + self._stored.spec.stack_size - 1
        self._index.make_frames_from(self._place)
        return self._index.store.rows(self._shard, self._stored, first, len(self) + 1)

    @property
    def actions(self) -> Array:
        """The chosen actions, as (T,) int32. Each is an index into the environment's `action_names`."""
        return np.array(self._stored.actions[self._steps], np.int32)

    @property
    def rewards(self) -> Array:
        """The rewards that the agent learned from, as (T,) float32. For Atari they are clipped to [-1, 1]."""
        return np.array(self._stored.rewards[self._steps], np.float32)

    @property
    def raw_rewards(self) -> Array | None:
        """The unclipped rewards, as (T,) float32, or None if the dataset lacks them."""
        shard = self._stored.shard
        return None if "raw_reward" in shard.missing else self._own(shard.raw_rewards)

    @property
    def action_probabilities(self) -> Array | None:
        """The behaviour policy's probability of each chosen action, as (T,) float32, or None if not logged."""
        shard = self._stored.shard
        return None if "action_probability" in shard.missing else self._own(shard.probabilities)

    @property
    def lives(self) -> Array | None:
        """The lives left at each observation, as (T + 1,) int32. They are 0 in a game that has no lives.

        It is None if the dataset lacks them. `batch-rl derive` adds them to Atari data that was logged without them.
        """
        lives = self._per_frame("lives")
        return None if lives is None else lives.astype(np.int32)

    @property
    def extras(self) -> dict[str, Array]:
        """Other arrays with an entry per observation. `batch-rl derive --ram` adds "ram", (T + 1, 128) uint8."""
        ram = self._per_frame("ram")
        return {} if ram is None else {"ram": ram.copy()}

    @property
    def returns_to_go(self) -> Array:
        """The undiscounted sum of unclipped rewards from each step to the episode's end, as (T,) float32.

        If the dataset lacks unclipped rewards, as data imported from 2019 does, the clipped ones are summed.
        """
        return self._stored.returns_to_go(self._steps.start)[: len(self)]

    @property
    def raw_return(self) -> float:
        """The unclipped score of the whole episode, even if a subset kept only a part of it."""
        return self._stored.shard.table.raw_return.item(self._stored.number)

    @property
    def truncated(self) -> bool:
        """True if a time limit or a subset cut the episode off, False if the game was over."""
        return self._stored.truncated or self._steps.stop < self._stored.length

    def _per_frame(self, name: str) -> Array | None:
        values = self._stored.per_frame(name)
        return None if values is None else values[self._steps.start : self._steps.stop + 1]

    def _own(self, rows: Array) -> Array:
        return rows[self._stored.span][self._steps].astype(np.float32)


def stored_steps(episode: Episode) -> tuple[StoredEpisode, slice]:
    """Returns where an episode is stored, and which of its steps a subset kept. It is not part of the public API."""
    return episode._stored, episode._steps
