"""Uniform replay: any of the newest steps, with equal chance."""

from collections.abc import Sequence

import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.console.output import say
from batch_rl.frames.tiles import NoRoom
from batch_rl.replay.device import DeviceWindow, streaming_note
from batch_rl.replay.source import Draw
from batch_rl.replay.window import Window
from batch_rl.sampling.gather import Gather
from batch_rl.sampling.plan import STEP, consecutive, plan_transitions
from batch_rl.sampling.stores import fetch_from_episodes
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
        # The steps of the ticks in `_tabled`, as (ticks, num_envs) with rows to spare.
        self._table, self._tabled = np.zeros((0, num_envs), STEP), range(0)

    def load(self, device_bytes: float, stop: StopFlag) -> None:
        """Makes later draws read their frames from a copy on the device, for as long as that fits."""
        if device_bytes:
            spec = self._episodes[0][0].spec
            try:
                self._device = DeviceWindow(self, spec, self._planned_steps, device_bytes)
            except NoRoom as reason:
                say(streaming_note(reason))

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
        return self._agent.horizon_at(self.steps)

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        span, width = self.span, self.num_envs
        return self._draw_at(rng.integers(span.start * width, span.stop * width, batches * self._own_rows))

    def _draw_at(self, numbers: Array) -> Draw:
        """Plans the transitions that begin at the steps with these numbers."""
        horizon, gamma, width = self.horizon, self._agent.gamma, self.num_envs
        newest = numbers.item(numbers.argmax())  # `max` takes several times as long.
        if newest // width + horizon > self._tabled.stop:  # In a large window, few draws need new steps.
            self._extend_table()
        first = self._tabled.start
        # Added to a step's number, these give the places in the flat table of that step and its emulator's next ones.
        later = np.arange(-first * width, (horizon - first) * width, width)
        steps = self._table.take(numbers[:, None] + later)
        if device := self._device:
            try:
                device.catch_up(self, self._tabled.stop)
                plan = plan_transitions(steps, device.ids(numbers), horizon, gamma)
                return Draw(Gather(plan), device.ring.lookup)
            except NoRoom as reason:
                self._device = None
                say(streaming_note(reason))
        episodes, firsts = self.find(numbers)
        plan = plan_transitions(steps, consecutive(firsts, episodes[0].spec.stack_size), horizon, gamma)
        return Draw(Gather(plan, fetch_from_episodes(episodes, plan.frames)))

    def _extend_table(self) -> None:
        ticks, first, stop = self.ticks, self._tabled.start, self._tabled.stop
        if ticks.stop - first > len(self._table):
            kept = self._table[ticks.start - first : stop - first]
            self._table, first = np.zeros((len(ticks) * 9 // 8 + 1, self.num_envs), STEP), ticks.start
            self._table[: len(kept)] = kept
        new = max(stop, ticks.start)
        self.read_steps(new, self._table[new - first :])
        self._tabled = range(first, ticks.stop)
