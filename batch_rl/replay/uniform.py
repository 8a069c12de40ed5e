"""Uniform replay: any of the newest steps, with equal chance."""

from collections.abc import Iterable, Sequence

import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.console.output import say
from batch_rl.frames.tiles import NoRoom
from batch_rl.replay.device import DeviceWindow, streaming_note
from batch_rl.replay.source import Draw, Packed
from batch_rl.replay.window import Window
from batch_rl.sampling.gather import Gather
from batch_rl.sampling.packed import Planner
from batch_rl.sampling.plan import consecutive, plan_transitions
from batch_rl.sampling.stores import fetch_from_episodes
from batch_rl.storage.episode import EpisodeLog
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag


class UniformReplay(Window):
    """A batch source that samples uniformly from the newest `replay_capacity` steps.

    Its batches leave room for `Agent.offline_rows`. `planned_steps` says how much room to make on the device at first.
    """

    def __init__(self, agent: Agent, num_envs: int, planned_steps: int = 0):
        super().__init__(num_envs, agent.replay_capacity // num_envs)
        self._agent, self._own_rows = agent, agent.batch_size - agent.offline_rows
        self._planned_steps = min(planned_steps, agent.replay_capacity)
        self.ticks_per_round = agent.update_period / num_envs
        self._device: DeviceWindow | None = None
        self._planner: Planner | None = None
        self._counted_until, self._gap = 0, 0.0

    def load(self, device_bytes: float, stop: StopFlag) -> None:
        """Makes later draws read their frames from a copy on the device, for as long as that fits."""
        if device_bytes:
            try:
                self._device = DeviceWindow(self, self._planned_steps, device_bytes)
            except NoRoom as reason:
                self._stream(reason)

    def _stream(self, reason: NoRoom) -> None:
        self._device = self._planner = None
        say(streaming_note(reason))

    def begin(self, episodes: Iterable[EpisodeLog]) -> None:
        for episode in episodes:
            if self._device:
                self._device.begin(episode, self._episodes[episode.emulator][-1])
            super().begin([episode])

    def _take(self, slots: Array, frames: Array) -> None:
        if self._device:
            try:
                self._device.add(frames)
            except NoRoom as reason:
                self._stream(reason)
        super()._take(slots, frames)

    def updates_due(self) -> Sequence[int]:
        """After the warm-up, an update falls due every `update_period` steps."""
        due = self._due_in(self.tick)
        return due if due and self.span else ()

    def updates_after(self, due: Sequence[int]) -> int:
        return len(self._due_in((due[-1] + self._agent.update_period - 1) // self.num_envs))

    def _due_in(self, tick: int) -> range:
        period = self._agent.update_period
        before = max(tick * self.num_envs, self._agent.min_replay_history)
        return range((before // period + 1) * period, (tick + 1) * self.num_envs + 1, period)

    @property
    def span(self) -> range:
        """The ticks that can be sampled: those in the window whose n-step transitions have been played in full."""
        return range(self.ticks.start, self.tick - self._agent.longest_horizon + 1)

    @property
    def horizon(self) -> int:
        """The n of the n-step returns that are drawn now."""
        return self._agent.horizon_at(self.steps, self._reward_gap() if self._agent.reward_gap_share else 0)

    def _reward_gap(self) -> float:
        """Returns the mean number of steps per reward over half of the window, or all its steps if it has no reward.

        That half moves on only at fixed ticks. So it is seldom counted, and a resumed run counts the same steps.
        """
        period = max(1, self.size // 8)
        end = self.tick // period * period
        if end != self._counted_until:
            self.catch_up()
            first = max(self.ticks.start, end - 4 * period)
            rewards = self.read_steps(np.arange(first * self.num_envs, end * self.num_envs))["reward"]
            self._counted_until, self._gap = end, rewards.size / max(1, int(np.count_nonzero(rewards)))
        return self._gap

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        span, width = self.span, self.num_envs
        return self._draw_at(rng.integers(span.start * width, span.stop * width, batches * self._own_rows))

    def _draw_at(self, numbers: Array) -> Draw:
        """Plans the transitions that begin at the steps with these numbers."""
        horizon, gamma, width = self.horizon, self._agent.gamma, self.num_envs
        end = numbers.item(numbers.argmax()) // width + horizon  # `max` takes several times as long.
        if end > self._tabled.stop:
            self.catch_up()
        if device := self._device:
            try:
                device.catch_up(end)
            except NoRoom as reason:
                self._stream(reason)
            else:
                planner = self._planner
                if not planner or planner.table is not self._table or planner.horizon != horizon:
                    first = self._tabled.start * width
                    planner = self._planner = Planner(self._table, first, device.ids, horizon, gamma)
                return Draw(Packed(planner.plan(numbers)), device.ring.lookup)
        steps = self.read_steps(numbers[:, None] + np.arange(0, horizon * width, width))
        episodes, firsts = self.find(numbers)
        plan = plan_transitions(steps, consecutive(firsts, episodes[0].spec.stack_size), horizon, gamma)
        return Draw(Gather(plan, fetch_from_episodes(episodes, plan.frames)))
