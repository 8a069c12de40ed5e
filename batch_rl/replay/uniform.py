"""Uniform replay: any of the newest steps, with equal chance."""

from collections.abc import Sequence

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.console.output import say
from batch_rl.frames.tiles import NoRoom
from batch_rl.replay._device_window import DeviceWindow
from batch_rl.replay.device import streaming_note
from batch_rl.replay.source import Draw
from batch_rl.replay.window import Window
from batch_rl.sampling.gather import Gather
from batch_rl.sampling.plan import consecutive, plan_transitions
from batch_rl.sampling.stores import fetch_from_episodes
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array


class UniformReplay(Window):
    """A batch source that samples uniformly from the newest `replay_capacity` steps."""

    def __init__(self, agent: Agent, num_envs: int):
        super().__init__(num_envs, agent.replay_capacity // num_envs)
        self._agent = agent
        self._device: DeviceWindow | None = None

    def keep_on_device(self, spec: EnvironmentSpec, planned_steps: int, budget: float) -> None:
        """Makes later draws read their frames from a copy on the device, for as long as that fits in `budget` bytes."""
        steps = min(planned_steps, self._agent.replay_capacity)
        try:
            self._device = DeviceWindow(self, spec, steps, budget)
        except NoRoom as reason:
            say(streaming_note(reason))

    @property
    def span(self) -> range:
        """The ticks that can be sampled: those in the window whose n-step transitions have been played in full."""
        ticks = self.ticks
        return range(ticks.start, ticks.stop - self._agent.longest_horizon + 1)

    @property
    def horizon(self) -> int:
        """The n of the n-step returns that are drawn now."""
        return self._agent.horizon_at(self.ticks.stop * self.num_envs)

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        span = self.span
        flat = rng.integers(len(span) * self.num_envs, size=batches * self._agent.batch_size)
        return self._draw_at(flat % self.num_envs, span.start + flat // self.num_envs)

    def take_losses(self, draw: Draw, losses: Sequence[jax.Array | Array]) -> None:
        """Does nothing, since uniform sampling does not depend on the losses."""

    def _draw_at(self, emulators: Array, ticks: Array) -> Draw:
        horizon, gamma = self.horizon, self._agent.gamma
        steps = self.read_steps(emulators, ticks, horizon)
        if device := self._device:
            try:
                device.catch_up(self)
                plan = plan_transitions(steps, device.ids(emulators, ticks), horizon, gamma)
                return Draw(Gather(plan), frames=device.ring)
            except NoRoom as reason:
                self._device = None
                say(streaming_note(reason))
        episodes, firsts = self.find(emulators, ticks)
        plan = plan_transitions(steps, consecutive(firsts, episodes[0].spec.stack_size), horizon, gamma)
        return Draw(Gather(plan, fetch_from_episodes(episodes, plan.frames)))
