"""Uniform replay: a window over the newest steps of each emulator.

The buffer copies no frames. It points to the same compressed episodes that become shards, and sees them grow
as they are played. A step is addressed by its emulator and its tick, which counts that emulator's steps from
the start of the run. A buffer that is rebuilt from shards therefore samples exactly as the live one did.
"""

import bisect
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.dataset.episode import BlockEpisode, EpisodeLog
from batch_rl.dataset.gather import Gather
from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.dataset.shard import Shard, StoredEpisode
from batch_rl.frames.tiles import NoRoom
from batch_rl.replay._device_window import DeviceWindow
from batch_rl.replay.device import streaming_note
from batch_rl.replay.source import Draw
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.system.arrays import Array
from batch_rl.system.output import say


class UniformReplay:
    """A batch source that samples uniformly from the newest `replay_capacity` steps."""

    def __init__(self, agent: Agent, num_envs: int):
        self._agent = agent
        self._num_envs = num_envs
        self._window = agent.replay_capacity // num_envs  # In ticks.
        self._episodes: list[list[BlockEpisode]] = [[] for _ in range(num_envs)]
        self._first_ticks: list[list[int]] = [[] for _ in range(num_envs)]
        self._oldest = 0  # The first tick that every emulator has.
        self._device: DeviceWindow | None = None

    def keep_on_device(self, spec: EnvironmentSpec, planned_steps: int, budget: float) -> None:
        """From now on, the frames also go to the device, for as long as they fit in `budget` bytes."""
        steps = min(planned_steps, self._agent.replay_capacity)
        try:
            self._device = DeviceWindow(self._agent, spec, self._num_envs, steps, budget)
        except NoRoom as reason:
            say(streaming_note(reason))

    def add(self, emulator: int, episode: BlockEpisode, first_tick: int) -> None:
        """Adds an emulator's next episode, and lets go of those that have left the window."""
        episodes, first_ticks = self._episodes[emulator], self._first_ticks[emulator]
        episodes.append(episode)
        first_ticks.append(first_tick)
        expired = max(0, bisect.bisect_right(first_ticks, first_tick - self._window) - 1)
        del episodes[:expired], first_ticks[:expired]
        self._oldest = max(self._oldest, first_ticks[0])

    @property
    def span(self) -> range:
        """The ticks that can be sampled: those in the window whose n steps have all been taken."""
        end = self._first_ticks[0][-1] + self._episodes[0][-1].length  # The emulators step together.
        return range(max(self._oldest, end - self._window), end - self._agent.update_horizon + 1)

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        span = self.span
        flat = rng.integers(len(span) * self._num_envs, size=batches * self._agent.batch_size)
        return self._draw_at(flat % self._num_envs, span.start + flat // self._num_envs)

    def take_losses(self, draw: Draw, losses: Sequence[jax.Array]) -> None:
        """Uniform sampling has no use for them."""

    def _draw_at(self, emulators: Array, ticks: Array) -> Draw:
        if self._device:
            try:
                return self._device.draw(emulators, ticks, self.span, self._episodes_in)
            except NoRoom as reason:
                self._device = None
                say(streaming_note(reason))
        agent, picks = self._agent, []
        for emulator, tick in zip(emulators.tolist(), ticks.tolist(), strict=True):
            first_ticks = self._first_ticks[emulator]
            number = bisect.bisect_right(first_ticks, tick) - 1
            picks.append((self._episodes[emulator][number], tick - first_ticks[number]))
        return Draw(
            Gather(picks[0][0].spec, len(picks), picks.__getitem__, agent.update_horizon, agent.gamma)
        )

    def _episodes_in(self, ticks: range) -> Iterator[tuple[int, BlockEpisode, int]]:
        for emulator, (episodes, first_ticks) in enumerate(
            zip(self._episodes, self._first_ticks, strict=True)
        ):
            first = bisect.bisect_right(first_ticks, ticks.start) - 1
            for number in range(first, bisect.bisect_left(first_ticks, ticks.stop)):
                yield emulator, episodes[number], first_ticks[number]

    def arrays(self) -> dict[str, Array]:
        """What a checkpoint must hold. The steps themselves are in the shards."""
        return {}

    def restore(self, checkpoint: Checkpoint, playing: Sequence[EpisodeLog], tick: int) -> None:
        """Fills the window from the newest shards. `playing` has each emulator's episode as it is at `tick`."""
        newest_first: list[list[tuple[BlockEpisode, int]]] = [[(e, tick - e.length)] for e in playing]

        def lacks_steps(emulator: int) -> bool:
            return newest_first[emulator][-1][1] > tick - self._window

        for info in reversed(checkpoint.manifest.shards):
            if not any(map(lacks_steps, range(self._num_envs))):
                break
            shard = Shard(checkpoint.folder, checkpoint.manifest, info)
            shard.preload()
            (emulators,) = shard.read_sidecar("episode_emulator")
            for number, emulator in reversed(list(enumerate(emulators.tolist()))):
                if lacks_steps(emulator):
                    stored, found = StoredEpisode(shard, number), newest_first[emulator]
                    found.append((stored, found[-1][1] - stored.length))
        for emulator, found in enumerate(newest_first):
            for episode, first_tick in reversed(found):
                self.add(emulator, episode, first_tick)
