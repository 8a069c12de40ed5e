"""Counts an online run's steps, and works out from them the value of epsilon and when updates fall due."""

from collections.abc import Sequence

from batch_rl.agents.exploration import linear_epsilon
from batch_rl.agents.settings import Agent


class Clock:
    """Counts ticks. In one tick, every emulator takes one step."""

    def __init__(self, agent: Agent, num_envs: int):
        self._agent, self._num_envs = agent, num_envs
        self.tick = 0  # The number of ticks that have finished.

    @property
    def steps(self) -> int:
        return self.tick * self._num_envs

    @property
    def epsilon(self) -> float:
        agent = self._agent
        if agent.epsilon_schedule == "constant":
            return agent.epsilon_train
        return linear_epsilon(
            self.steps, agent.min_replay_history, agent.epsilon_decay_period, agent.epsilon_train
        )

    def updates_due(self, tick: int) -> Sequence[int]:
        """Returns the steps within a tick after which an update falls due. The run's first step is number 1."""
        period = self._agent.update_period
        before = max(tick * self._num_envs, self._agent.min_replay_history)
        return range((before // period + 1) * period, (tick + 1) * self._num_envs + 1, period)

    def updates_after(self, due: Sequence[int]) -> Sequence[int]:
        """Returns `updates_due` for the first tick after `due` that has any updates."""
        return self.updates_due((due[-1] + self._agent.update_period - 1) // self._num_envs)


class RolloutClock(Clock):
    """All of a rollout's updates fall due in the tick after it, when the values of its last states are known."""

    def updates_due(self, tick: int) -> Sequence[int]:
        agent, step = self._agent, tick * self._num_envs
        if tick % agent.rollout_length or step <= agent.min_replay_history:
            return ()
        return [step] * (agent.rollout_epochs * agent.rollout_length * self._num_envs // agent.batch_size)

    def updates_after(self, due: Sequence[int]) -> Sequence[int]:
        """Returns no updates, since batches cannot be drawn from a rollout that has not been played yet."""
        return ()
