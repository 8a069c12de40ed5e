"""The batches that users get, and the functions that read them."""

from typing import NamedTuple

import numpy as np

from batch_rl.frames.stacks import stack_each, stack_ends
from batch_rl.sampling.index import StepIndex
from batch_rl.sampling.plan import plan_sequences
from batch_rl.storage.shard import StoredEpisode
from batch_rl.system.arrays import Array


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


def read_batch(index: StepIndex, positions: Array, n_step: int, gamma: float) -> Batch:
    """Reads the transitions that begin at these positions."""
    found = index.gather(positions, n_step, gamma).result()
    state, next_state = stack_ends(found.frames, index.shards.spec.stack_size)
    discount = found.discount * ~found.terminal
    return Batch(state, found.action, found.reward, next_state, found.terminal, found.truncated, discount)


def read_game_batch(index: StepIndex, positions: Array, n_step: int, gamma: float) -> GameBatch:
    return GameBatch(*read_batch(index, positions, n_step, gamma), game=index.games_at(positions))


def read_sequences(index: StepIndex, positions: Array, length: int) -> SequenceBatch:
    """Reads the windows of steps that begin at these positions."""
    spec, found = index.shards.spec, index.find(positions, length)
    plan = plan_sequences(found.steps, found.step, found.left, spec.stack_size, length)
    frames = index.store.fetch(found.shard, found.episode, plan.frames).result()
    state = np.zeros((*plan.mask.shape, *spec.observation_shape, spec.stack_size), spec.observation_dtype)
    return_to_go, raw_reward = np.zeros_like(plan.reward), np.zeros_like(plan.reward)
    windows = np.array([found.shard, found.episode, found.step, plan.mask.sum(axis=1)]).T.tolist()
    for i, (shard, number, start, count) in enumerate(windows):
        stack_each(frames[i], state[i, :count])
        episode = StoredEpisode(index.shards.open(shard), number)
        return_to_go[i, :count] = episode.returns_to_go(start)[:count]
        raw_reward[i, :count] = episode.shard.raw_rewards[episode.span][start : start + count]
    return SequenceBatch(state, plan.action, plan.reward, return_to_go, plan.timestep, plan.mask, raw_reward)


def read_game_sequences(index: StepIndex, positions: Array, length: int) -> GameSequenceBatch:
    windows = read_sequences(index, positions, length)
    return GameSequenceBatch(**windows._asdict(), game=index.games_at(positions))
