"""An online run's clock, and the schedules that follow it."""

from collections.abc import Sequence

from batch_rl.agents.exploration import linear_epsilon
from batch_rl.agents.settings import Agent


class Clock:
    """Counts ticks. In one tick, every emulator takes one step."""

    def __init__(self, agent: Agent, num_envs: int):
        self._agent, self._num_envs = agent, num_envs
        self.tick = 0  # How many have finished.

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
        """The steps of a tick after which an update falls due. Steps count from 1, at the start of the run."""
        period = self._agent.update_period
        before = max(tick * self._num_envs, self._agent.min_replay_history)
        return range((before // period + 1) * period, (tick + 1) * self._num_envs + 1, period)

    def updates_after(self, due: Sequence[int]) -> Sequence[int]:
        """The updates of the next tick that has any."""
        return self.updates_due((due[-1] + self._agent.update_period - 1) // self._num_envs)


class RolloutClock(Clock):
    """All of a rollout's updates fall due in the tick after it, when the values of its last states are known."""

    def updates_due(self, tick: int) -> Sequence[int]:
        agent, step = self._agent, tick * self._num_envs
        if tick % agent.rollout_length or step <= agent.min_replay_history:
            return ()
        return [step] * (agent.rollout_epochs * agent.rollout_length * self._num_envs // agent.batch_size)

    def updates_after(self, due: Sequence[int]) -> Sequence[int]:
        """None can be drawn ahead, since the next rollout has not been played."""
        return ()
