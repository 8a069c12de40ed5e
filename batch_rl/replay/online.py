"""An online run's replay: it follows the play tick by tick, and says when updates fall due.

A tick is one step of every emulator. The run's steps are numbered from 1, across all emulators.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence

from batch_rl.agents.policy import Policy
from batch_rl.agents.settings import Agent
from batch_rl.config.settings import Config
from batch_rl.dataset.reader import Dataset
from batch_rl.replay.device import device_budget
from batch_rl.replay.fixed import FixedReplay
from batch_rl.replay.mixed import MixedReplay
from batch_rl.replay.prioritized import PrioritizedReplay
from batch_rl.replay.rollouts import Rollouts
from batch_rl.replay.source import BatchSource
from batch_rl.replay.uniform import UniformReplay
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag


class OnlineReplay(abc.ABC):
    window: UniformReplay | Rollouts  # The run's own newest steps.
    source: BatchSource
    ticks_per_round: float  # How long the weights stay the same.
    see_values: Callable[[Array], None] | None = None  # If set, it needs the player's values at every tick.

    def __init__(self, agent: Agent, num_envs: int):
        self._agent, self._num_envs = agent, num_envs
        self.tick = 0  # The number of ticks that have finished.

    @property
    def steps(self) -> int:
        return self.tick * self._num_envs

    def start(self, checkpoint: Checkpoint | None, playing: Sequence[EpisodeLog]) -> None:
        """Starts afresh, or as it was at the checkpoint. `playing` has each emulator's episode."""
        if checkpoint:
            self.tick = checkpoint.record.tick
            self.window.restore(checkpoint, playing, self.tick)
        else:
            for episode in playing:
                self.window.add(episode.emulator, episode, 0)

    def end_tick(self, lost_lives: Iterable[int], begun: Iterable[EpisodeLog]) -> None:
        """Counts a tick, given the emulators whose return it ends with a lost life, and the new episodes."""
        for emulator in lost_lives:
            self.window.lose_life(emulator, self.tick)
        self.tick += 1
        for episode in begun:
            self.window.add(episode.emulator, episode, self.tick)

    @abc.abstractmethod
    def load(self, config: Config, policy: Policy, stop: StopFlag) -> None:
        """Gets the frames ready to be drawn, in memory or on the device."""

    @abc.abstractmethod
    def updates_due(self) -> Sequence[int]:
        """Returns the steps of the tick under way after which an update falls due."""

    @abc.abstractmethod
    def updates_after(self, due: Sequence[int]) -> int:
        """Returns how many batches of the round after `due` can be drawn ahead."""


class ReplayBuffer(OnlineReplay):
    """After the warm-up, an update falls due every `update_period` steps. Its batch may be partly of fixed `data`."""

    window: UniformReplay

    def __init__(self, agent: Agent, num_envs: int, data: Dataset | None = None):
        super().__init__(agent, num_envs)
        self.ticks_per_round = agent.update_period / num_envs
        scheme = PrioritizedReplay if agent.replay_scheme == "prioritized" else UniformReplay
        own_share = dataclasses.replace(agent, batch_size=agent.batch_size - agent.offline_rows)
        self.source = self.window = scheme(own_share, num_envs)
        self._fixed: FixedReplay | None = None
        if data is not None:
            self._fixed = FixedReplay(dataclasses.replace(agent, batch_size=agent.offline_rows), data)
            self.source = MixedReplay(agent, self._fixed, self.window)

    def load(self, config: Config, policy: Policy, stop: StopFlag) -> None:
        runner, spec = config.runner, policy.spec
        if self._fixed:  # Mixed batches are put together on the host.
            self._fixed.load(config.data.preload, 0, stop)
        elif policy.compute.accelerator and (budget := device_budget(runner.device_replay_gb)):
            unfinished = runner.num_envs * (spec.max_episode_steps or 0)
            planned_steps = runner.num_iterations * runner.training_steps + unfinished
            self.window.keep_on_device(spec, planned_steps, budget)

    def updates_due(self) -> Sequence[int]:
        due = self._due_in(self.tick)
        return due if due and self.window.span else ()

    def updates_after(self, due: Sequence[int]) -> int:
        return len(self._due_in((due[-1] + self._agent.update_period - 1) // self._num_envs))

    def _due_in(self, tick: int) -> range:
        period = self._agent.update_period
        before = max(tick * self._num_envs, self._agent.min_replay_history)
        return range((before // period + 1) * period, (tick + 1) * self._num_envs + 1, period)


class RolloutReplay(OnlineReplay):
    """All of a rollout's updates fall due in the tick after it, when the values of its last states are known."""

    window: Rollouts

    def __init__(
        self, agent: Agent, num_envs: int, spec: EnvironmentSpec, value_of: Callable[[Array], Array]
    ):
        super().__init__(agent, num_envs)
        self.ticks_per_round = agent.rollout_length
        self.source = self.window = Rollouts(agent, spec, num_envs, value_of)
        self.see_values = lambda values: self.window.see_values(self.tick, values)

    def load(self, config: Config, policy: Policy, stop: StopFlag) -> None:
        """Does nothing, since each round takes its own rollout's frames to the device."""

    def updates_due(self) -> Sequence[int]:
        agent = self._agent
        if self.tick % agent.rollout_length or self.steps <= agent.min_replay_history or not self.window.span:
            return ()
        batches = agent.rollout_epochs * agent.rollout_length * self._num_envs // agent.batch_size
        return [self.steps] * batches

    def updates_after(self, due: Sequence[int]) -> int:
        """Returns 0, since batches cannot be drawn from a rollout that has not been played yet."""
        return 0


def online_replay(
    agent: Agent,
    num_envs: int,
    spec: EnvironmentSpec,
    data: Dataset | None,
    value_of: Callable[[Array], Array],
) -> OnlineReplay:
    """Builds the replay that `Agent.replay_scheme` names. `value_of` gives states' largest Q-values."""
    if agent.uses_rollouts:
        return RolloutReplay(agent, num_envs, spec, value_of)
    return ReplayBuffer(agent, num_envs, data)
