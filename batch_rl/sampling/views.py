"""What the reader hands to users: episodes, batches of transitions and batches of sequences."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batch_rl.frames.stacks import stack_ends
from batch_rl.sampling.gather import Transitions
from batch_rl.storage.shard import StoredEpisode
from batch_rl.system.arrays import Array


class Episode:
    """One episode of T = len(episode) steps, or the part of it that a subset kept. Get one from `Dataset.episodes`.

    Frames are decompressed when `observations` is first read.

    Example:
        episode = batch_rl.open_dataset("data/Pong").episodes[0]
        print(episode.observations.shape, episode.actions.shape)  # (T + 1, 84, 84) and (T,)
    """

    def __init__(self, stored: StoredEpisode, start: int, stop: int):
        self._stored = stored
        self._steps = slice(start, stop)

    def __len__(self) -> int:
        return self._steps.stop - self._steps.start

    def __repr__(self) -> str:
        return f"Episode(steps={len(self)}, raw_return={self.raw_return:g}, truncated={self.truncated})"

    @cached_property
    def observations(self) -> Array:
        """The unstacked frames, from the first to the one after the last action, as (T + 1, *frame)."""
        return self._stored.rows(self._steps.start + self._stored.spec.stack_size - 1, len(self) + 1)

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
        return _returns_to_go(self._stored)[self._steps]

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


def _returns_to_go(episode: StoredEpisode) -> Array:
    rewards = episode.shard.raw_rewards[episode.span]
    return np.cumsum(rewards[::-1], dtype=np.float64)[::-1].astype(np.float32)


class Batch(NamedTuple):
    """B transitions, as `Dataset.batches` yields them. Each spans `n_step` steps, or fewer if its episode ends.

    Example:
        batch = next(data.batches(32, n_step=3))
        target = batch.reward + batch.discount * q(batch.next_state).max(axis=1)  # For a Q-function `q`.
    """

    state: Array  # (B, *frame, stack_size), the newest frame last.
    action: Array  # (B,) int32
    reward: Array  # (B,) float32: the discounted sum over the transition's steps.
    next_state: Array  # The state after the transition's last step, shaped like `state`.
    terminal: Array  # (B,) bool: the game is over in next_state. False at a time limit.
    truncated: Array  # (B,) bool: a time limit ended the episode in next_state.
    discount: Array  # (B,) float32: gamma ** steps, or 0 where terminal.


def make_batch(transitions: Transitions, stack_size: int) -> Batch:
    state, next_state = stack_ends(transitions.frames, stack_size)
    return Batch(
        state=state,
        action=transitions.action,
        reward=transitions.reward,
        next_state=next_state,
        terminal=transitions.terminal,
        truncated=transitions.truncated,
        discount=transitions.discount * ~transitions.terminal,
    )


class SequenceBatch(NamedTuple):
    """B windows of L consecutive steps, as `Dataset.sequences` yields them.

    Steps past an episode's end, or past the point where a subset cut it, are zeros and have a False `mask`.

    Example:
        windows = next(data.sequences(length=30, batch_size=8))
        next_return_to_go = windows.return_to_go - windows.raw_reward
    """

    state: Array  # (B, L, *frame, stack_size)
    action: Array  # (B, L) int32
    reward: Array  # (B, L) float32: as in `Episode.rewards`, so clipped for Atari.
    return_to_go: Array  # (B, L) float32: the sum of `raw_reward` from this step to the episode's end.
    timestep: Array  # (B, L) int32: the step's place in its episode.
    mask: Array  # (B, L) bool: True for real steps, and False for padding.
    raw_reward: Array  # (B, L) float32: unclipped, unless the data has only clipped rewards, as 2019's has.


def make_sequences(windows: Sequence[tuple[StoredEpisode, int, int]], length: int) -> SequenceBatch:
    """Reads windows of up to `length` steps, each given as (episode, first step, step to stop before)."""
    spec = windows[0][0].spec
    shape = (len(windows), length)
    out = SequenceBatch(
        np.zeros((*shape, *spec.observation_shape, spec.stack_size), spec.observation_dtype),
        *(
            np.zeros(shape, dtype)
            for dtype in (np.int32, np.float32, np.float32, np.int32, np.bool_, np.float32)
        ),
    )
    for i, (episode, start, limit) in enumerate(windows):
        count = min(length, limit - start)
        steps = slice(start, start + count)
        frames = episode.rows(start, count + spec.stack_size - 1)
        stacks = np.lib.stride_tricks.sliding_window_view(frames, spec.stack_size, axis=0)
        out.state[i, :count] = stack_ends(np.moveaxis(stacks, -1, 1), spec.stack_size, ends=1)[0]
        out.action[i, :count] = episode.actions[steps]
        out.reward[i, :count] = episode.rewards[steps]
        out.return_to_go[i, :count] = _returns_to_go(episode)[steps]
        out.raw_reward[i, :count] = episode.shard.raw_rewards[episode.span][steps]
        out.timestep[i, :count] = np.arange(start, start + count)
        out.mask[i, :count] = True
    return out


class GameBatch(NamedTuple):
    """B transitions from many games, as `Games.batches` yields them.

    The fields and their shapes are those of `Batch`, with `game` added. Actions are ALE's 18 ids.

    Example:
        batch = next(games.batches(32))
        print(games.names[batch.game[0]], batch.action[0])
    """

    state: Array
    action: Array
    reward: Array
    next_state: Array
    terminal: Array
    truncated: Array
    discount: Array
    game: Array  # (B,) int32: an index into `Games.names`.


class GameSequenceBatch(NamedTuple):
    """B windows of steps from many games, as `Games.sequences` yields them.

    The fields and their shapes are those of `SequenceBatch`, with `game` added. Actions are ALE's 18 ids.

    Example:
        windows = next(games.sequences(length=30, batch_size=8))
        print(games.names[windows.game[0]], windows.action[0])
    """

    state: Array
    action: Array
    reward: Array
    return_to_go: Array
    timestep: Array
    mask: Array
    game: Array  # (B,) int32: an index into `Games.names`.
    raw_reward: Array
