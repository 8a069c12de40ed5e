"""Rollouts, as in PQN (Gallici et al. 2024, "Simplifying Deep Temporal Difference Learning").

In a *rollout*, each emulator plays `rollout_length` steps with the same weights. The learner makes
`rollout_epochs` passes over those steps, and then drops them. Each step's Q(lambda) return is computed before
the first pass. A batch holds that return as its reward, and has no next state.
"""

import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.replay.source import Draw
from batch_rl.replay.window import Window, dropped_steps
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.sampling.gather import Gather
from batch_rl.sampling.plan import Transitions
from batch_rl.storage.episode import GOES_ON, TRUNCATED, EpisodeLog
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


class Rollouts(Window):
    """A batch source for the newest rollout.

    `value_of` maps N states, (N, stack_size, *frame), to the largest Q-value of each, (N,).
    """

    def __init__(
        self, agent: Agent, spec: EnvironmentSpec, num_envs: int, value_of: Callable[[Array], Array]
    ):
        super().__init__(num_envs, agent.rollout_length)
        self._agent, self._spec, self._value_of = agent, spec, value_of
        self.ticks_per_round = agent.rollout_length
        # Row t has the values of the states that followed the rollout's tick t.
        self._next_values = np.zeros((self.size, num_envs), np.float32)

    def see_values(self, values: Array) -> None:
        """Records the largest Q-value of each emulator's state in the tick under way, as computed for acting."""
        self._next_values[(self.tick - 1) % self.size] = values

    def updates_due(self) -> Sequence[int]:
        """All of a rollout's updates fall due in the tick after it, when the values of its last states are known."""
        agent = self._agent
        if self.tick % self.size or self.steps <= agent.min_replay_history or len(self.ticks) < self.size:
            return ()
        return [self.steps] * (agent.rollout_epochs * self.size * self.num_envs // agent.batch_size)

    def updates_after(self, due: Sequence[int]) -> int:
        """Returns 0, since batches cannot be drawn from a rollout that has not been played yet."""
        return 0

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        """Returns batches that pass over all of the rollout's steps once per epoch, each time in a new order."""
        self.catch_up()
        steps = self.read_steps(np.arange(self.steps - self.size * self.num_envs, self.steps))
        steps = steps.reshape(self.size, self.num_envs)
        frames, ids = self._frames()
        count, wanted = steps.size, batches * self._agent.batch_size
        order = np.concatenate([rng.permutation(count) for _ in range(-(-wanted // count))])[:wanted]
        plan = Transitions(
            frames=ids.reshape(count, -1)[order],
            action=steps["action"].ravel()[order],
            reward=self._returns(steps).ravel()[order],
            discount=np.zeros(wanted, np.float32),
            terminal=np.ones(wanted, np.bool_),
            truncated=np.zeros(wanted, np.bool_),
        )
        return Draw(Gather(plan), lambda: jax.tree_util.Partial(operator.getitem, frames))

    def _frames(self) -> tuple[Array, Array]:
        """Returns each of the rollout's frames once, so that less is sent to an accelerator.

        It also returns the indices of each state's frames among them, as (ticks, emulators, stack_size).
        """
        spec, stack = self._spec, self._spec.stack_size
        # Frame 0 stands for the blank ones before an episode, so the table's size does not depend on the episodes.
        room = 1 + self.num_envs * (self.size + stack - 1)
        frames = np.zeros((room, *spec.observation_shape), spec.observation_dtype)
        ids, used = np.empty((self.size, self.num_envs, stack), np.uint32), 1
        for emulator, episode, steps, rows in self.pieces(self.ticks):
            blank = max(0, stack - 1 - steps.start)
            count = len(steps) + stack - 1 - blank
            frames[used : used + count] = episode.rows(steps.start + blank, count)
            own = np.concatenate([np.zeros(blank, np.int64), used + np.arange(count)])
            ids[rows, emulator] = np.lib.stride_tricks.sliding_window_view(own, stack)
            used += count
        return frames, ids

    def _returns(self, steps: Array) -> Array:
        agent, ends = self._agent, steps["ending"] != GOES_ON
        values = np.where(ends, 0, self._next_values)
        if agent.bootstrap_on_timeout:
            # The agent never acted in an episode's final state, so its value is not known yet.
            cut_off = np.flatnonzero(steps["ending"] == TRUNCATED)
            episodes, _ = self.find(self.ticks.start * self.num_envs + cut_off)
            for place, episode in zip(cut_off, episodes, strict=True):
                final_state = episode.rows(episode.length, self._spec.stack_size)
                values.flat[place] = self._value_of(final_state[None])[0]
        return lambda_returns(steps["reward"], values, ends, agent.gamma, agent.q_lambda)

    def arrays(self) -> dict[str, Array]:
        return {**super().arrays(), "replay/next_values": self._next_values}

    def restore(self, checkpoint: Checkpoint, playing: Sequence[EpisodeLog]) -> None:
        super().restore(checkpoint, playing)
        self._next_values[:] = checkpoint.saved.arrays["replay/next_values"]
        if any(dropped_steps(checkpoint, playing)):
            self._oldest = self.tick  # The saved values are of steps that were dropped, so skip this rollout.
