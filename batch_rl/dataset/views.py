"""What the reader hands to users: episodes, batches of transitions and batches of sequences."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batch_rl.dataset.gather import Transitions
from batch_rl.dataset.shard import StoredEpisode
from batch_rl.frames.stacks import stack_ends
from batch_rl.system.arrays import Array


class Episode:
    """T steps of one episode. Frames are inflated when `observations` is first read."""

    def __init__(self, stored: StoredEpisode, start: int, stop: int):
        self._stored = stored
        self._steps = slice(start, stop)

    def __len__(self) -> int:
        return self._steps.stop - self._steps.start

    def __repr__(self) -> str:
        return f"Episode(steps={len(self)}, raw_return={self.raw_return:g}, truncated={self.truncated})"

    @cached_property
    def observations(self) -> Array:
        """(T + 1, *frame): single frames, from the first to the one after the last action."""
        return self._stored.rows(self._steps.start + self._stored.spec.stack_size - 1, len(self) + 1)

    @property
    def actions(self) -> Array:
        """(T,) int32."""
        return np.array(self._stored.actions[self._steps], np.int32)

    @property
    def rewards(self) -> Array:
        """(T,) float32, as the agent learned from them: clipped to [-1, 1] for Atari."""
        return np.array(self._stored.rewards[self._steps], np.float32)

    @property
    def raw_rewards(self) -> Array | None:
        """(T,) float32, or None if the dataset lacks them."""
        shard = self._stored.shard
        return None if "raw_reward" in shard.missing else self._own(shard.raw_rewards)

    @property
    def action_probabilities(self) -> Array | None:
        """(T,) float32: the behaviour policy's chance of each action, or None if the dataset lacks them."""
        shard = self._stored.shard
        return None if "action_probability" in shard.missing else self._own(shard.probabilities)

    @property
    def lives(self) -> Array | None:
        """(T + 1,) int32: the lives left at each observation, which are 0 in a game that has none.

        None if the dataset lacks them. `batch-rl derive` adds them to older Atari data.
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
        """(T,) float32: undiscounted raw rewards from each step to the episode's end."""
        return _returns_to_go(self._stored)[self._steps]

    @property
    def raw_return(self) -> float:
        """The score of the whole episode."""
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
    """Where an episode is stored, and which of its steps a subset kept. For the rest of batch_rl."""
    return episode._stored, episode._steps


def _returns_to_go(episode: StoredEpisode) -> Array:
    rewards = episode.shard.raw_rewards[episode.span]
    return np.cumsum(rewards[::-1], dtype=np.float64)[::-1].astype(np.float32)


class Batch(NamedTuple):
    """B transitions of up to n steps each; fewer where the episode ends first."""

    state: Array  # (B, *frame, stack_size), the newest frame last.
    action: Array  # (B,) int32
    reward: Array  # (B,) float32: the discounted sum over the transition's steps.
    next_state: Array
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
    """B windows of L consecutive steps. Steps past an episode's end are zeros with a False mask."""

    state: Array  # (B, L, *frame, stack_size)
    action: Array  # (B, L) int32
    reward: Array  # (B, L) float32
    return_to_go: Array  # (B, L) float32
    timestep: Array  # (B, L) int32: the step's place in its episode.
    mask: Array  # (B, L) bool


def make_sequences(windows: Sequence[tuple[StoredEpisode, int, int]], length: int) -> SequenceBatch:
    """Reads windows given as (episode, first step, step that must not be reached)."""
    spec = windows[0][0].spec
    shape = (len(windows), length)
    out = SequenceBatch(
        np.zeros((*shape, *spec.observation_shape, spec.stack_size), spec.observation_dtype),
        *(np.zeros(shape, dtype) for dtype in (np.int32, np.float32, np.float32, np.int32, np.bool_)),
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
        out.timestep[i, :count] = np.arange(start, start + count)
        out.mask[i, :count] = True
    return out


class GameBatch(NamedTuple):
    """A `Batch` from many games. Its actions are ALE's 18 ids."""

    state: Array
    action: Array
    reward: Array
    next_state: Array
    terminal: Array
    truncated: Array
    discount: Array
    game: Array  # (B,) int32: an index into `Games.names`.


class GameSequenceBatch(NamedTuple):
    """A `SequenceBatch` from many games. Its actions are ALE's 18 ids."""

    state: Array
    action: Array
    reward: Array
    return_to_go: Array
    timestep: Array
    mask: Array
    game: Array  # (B,) int32: an index into `Games.names`.
