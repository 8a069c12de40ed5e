"""Rollouts, as in PQN (Gallici et al. 2024, "Simplifying Deep Temporal Difference Learning").

In a *rollout*, each emulator plays `rollout_length` steps with the same weights. The learner makes
`rollout_epochs` passes over those steps, and then drops them. Each step's Q(lambda) return is computed before
the first pass. A batch holds that return as its reward, and has no next state.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.agents.update import Lookup
from batch_rl.replay.source import Draw
from batch_rl.replay.window import Window, dropped_steps
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.sampling.gather import Gather
from batch_rl.sampling.plan import Transitions
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array


def lambda_returns(rewards: Array, next_values: Array, ends: Array, gamma: float, q_lambda: float) -> Array:
    """Returns Peng's Q(lambda) returns. The arguments and the result are all (ticks, emulators).

    `next_values` has the largest Q-value of the state that each step led to, and 0 if that state is terminal.
    `ends` marks the steps after which the next tick belongs to another episode or life.
    """
    returns = np.empty(rewards.shape)
    later = next_values[-1].astype(np.float64)
    for t in reversed(range(len(rewards))):
        value = next_values[t].astype(np.float64)
        later = returns[t] = rewards[t] + gamma * np.where(ends[t], value, value + q_lambda * (later - value))
    return returns.astype(np.float32)


def _take(table: Any, ids: Any) -> Any:
    return table[ids]


class _Table(NamedTuple):
    """A rollout's frames, each stored once. Batches hold indices into it, so that less is sent to an accelerator."""

    frames: Array

    def lookup(self) -> Lookup:
        return jax.tree_util.Partial(_take, self.frames)


class Rollouts(Window):
    """A batch source for the newest rollout.

    `value_of` maps N states, (N, stack_size, *frame), to the largest Q-value of each, (N,).
    """

    def __init__(
        self, agent: Agent, spec: EnvironmentSpec, num_envs: int, value_of: Callable[[Array], Array]
    ):
        super().__init__(num_envs, agent.rollout_length)
        self._agent, self._spec, self._value_of = agent, spec, value_of
        # Row t has the values of the states that followed the rollout's tick t.
        self._next_values = np.zeros((self.size, num_envs), np.float32)

    @property
    def span(self) -> range:
        """The rollout's ticks, or an empty range if the window does not hold a whole rollout."""
        return self.ticks if len(self.ticks) == self.size else range(0)

    def see_values(self, tick: int, values: Array) -> None:
        """Records the largest Q-value of each emulator's state at `tick`, as computed when the agent acted."""
        self._next_values[(tick - 1) % self.size] = values

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        """Returns batches that pass over all of the rollout's steps once per epoch, each time in a new order."""
        table, steps = self._read()
        count, wanted = len(steps.action), batches * self._agent.batch_size
        order = np.concatenate([rng.permutation(count) for _ in range(-(-wanted // count))])[:wanted]
        return Draw(Gather(Transitions(*(column[order] for column in steps))), frames=table)

    def take_losses(self, draw: Draw, losses: Sequence[jax.Array | Array]) -> None:
        """Does nothing, since the order of a rollout's steps does not depend on the losses."""

    def _read(self) -> tuple[_Table, Transitions]:
        agent, spec, ticks, stack = self._agent, self._spec, self.ticks, self._spec.stack_size
        shape = (self.size, self.num_envs)
        # Frame 0 stands for the blank ones before an episode, so the table's size does not depend on the episodes.
        frames = np.zeros(
            (1 + self.num_envs * (self.size + stack - 1), *spec.observation_shape), spec.observation_dtype
        )
        ids, used = np.empty((*shape, stack), np.uint32), 1
        actions, rewards, ends = (
            np.empty(shape, np.int32),
            np.empty(shape, np.float32),
            np.empty(shape, np.bool_),
        )
        values = self._next_values.copy()
        for emulator, episode, steps, its_ticks, lost_life in self.pieces(ticks):
            place = its_ticks - ticks.start, emulator
            blank = max(0, stack - 1 - steps.start)
            count = len(steps) + stack - 1 - blank
            frames[used : used + count] = episode.rows(steps.start + blank, count)
            rows = np.concatenate([np.zeros(blank, np.int64), used + np.arange(count)])
            ids[place], used = np.lib.stride_tricks.sliding_window_view(rows, stack), used + count
            actions[place] = episode.actions[steps.start : steps.stop]
            rewards[place] = episode.rewards[steps.start : steps.stop]
            ends[place] = lost_life
            if episode.ended and steps.stop == episode.length:
                last = place[0][-1], emulator
                # The agent never acted in an episode's final state, so its value is not known yet.
                goes_on = episode.truncated and agent.bootstrap_on_timeout
                values[last] = self._value_of(episode.rows(episode.length, stack)[None])[0] if goes_on else 0
                ends[last] = True
            values[place[0][lost_life], emulator] = 0
        returns = lambda_returns(rewards, values, ends, agent.gamma, agent.q_lambda).ravel()
        unused = np.zeros_like(returns), np.ones(len(returns), np.bool_), np.zeros(len(returns), np.bool_)
        return _Table(frames), Transitions(ids.reshape(-1, stack), actions.ravel(), returns, *unused)

    def arrays(self) -> dict[str, Array]:
        return {**super().arrays(), "replay/next_values": self._next_values}

    def restore(self, checkpoint: Checkpoint, playing: Sequence[EpisodeLog], tick: int) -> None:
        super().restore(checkpoint, playing, tick)
        self._next_values[:] = checkpoint.saved.arrays["replay/next_values"]
        if any(dropped_steps(checkpoint, playing)):
            self._oldest = tick  # The saved values belong to steps that were dropped, so skip this rollout.
