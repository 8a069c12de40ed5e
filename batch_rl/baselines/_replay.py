"""The replay buffer: a window per emulator over the same compressed episodes that become shards.

A sample is addressed as (emulator, tick). The emulators step together, so a tick is a step of each. A buffer
rebuilt from shards therefore samples exactly as the live one did.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batch_rl.agents._settings import Agent
from batch_rl.baselines._priorities import SumTree
from batch_rl.dataset._episode import BlockEpisode
from batch_rl.dataset._files import Array
from batch_rl.dataset._gather import Pick


class Draw(NamedTuple):
    emulators: Array
    ticks: Array
    importance: Array | None  # The weight of each example's loss, under prioritised replay.


class Replay:
    """Samples uniformly from the newest `replay_capacity` steps."""

    def __init__(self, agent: Agent, num_envs: int):
        self.window = agent.replay_capacity // num_envs  # Ticks.
        self.tick = 0  # The caller advances it, once every emulator's episode has grown by a step.
        self._agent = agent
        self._num_envs = num_envs
        self._episodes: list[list[BlockEpisode]] = [[] for _ in range(num_envs)]
        self._first_ticks: list[list[int]] = [[] for _ in range(num_envs)]
        self._oldest = 0  # The first tick that every emulator has.

    def add(self, emulator: int, episode: BlockEpisode) -> None:
        """Adds an episode that begins at this tick, and lets go of those that have left the window."""
        episodes, first_ticks = self._episodes[emulator], self._first_ticks[emulator]
        episodes.append(episode)
        first_ticks.append(self.tick)
        expired = max(0, bisect.bisect_right(first_ticks, self.tick - self.window) - 1)
        del episodes[:expired], first_ticks[:expired]

    def restore(
        self, tick: int, episodes: Sequence[Sequence[BlockEpisode]], arrays: dict[str, Array]
    ) -> None:
        """Takes each emulator's latest episodes, oldest first, which reach up to `tick`."""
        self.tick = tick
        for emulator, own in enumerate(episodes):
            self._episodes[emulator] = list(own)
            lengths = np.array([episode.length for episode in own])
            self._first_ticks[emulator] = (tick - np.cumsum(lengths[::-1])[::-1]).tolist()
        self._oldest = max(first_ticks[0] for first_ticks in self._first_ticks)

    def arrays(self) -> dict[str, Array]:
        """What a checkpoint must hold, besides the tick."""
        return {}

    @property
    def span(self) -> range:
        """The ticks that can be sampled: those in the window whose n steps have all been taken."""
        return range(max(self._oldest, self.tick - self.window), self.tick - self._agent.update_horizon + 1)

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        span = self.span
        flat = rng.integers(len(span) * self._num_envs, size=batches * self._agent.batch_size)
        return Draw(flat % self._num_envs, span.start + flat // self._num_envs, None)

    def picks(self, draw: Draw) -> list[Pick]:
        picks = []
        for emulator, tick in zip(draw.emulators.tolist(), draw.ticks.tolist(), strict=True):
            first_ticks = self._first_ticks[emulator]
            number = bisect.bisect_right(first_ticks, tick) - 1
            picks.append((self._episodes[emulator][number], tick - first_ticks[number]))
        return picks


class PrioritizedReplay(Replay):
    """Dopamine's scheme: priority is sqrt(loss), and a loss weighs 1 / sqrt(priority), at most 1."""

    def __init__(self, agent: Agent, num_envs: int):
        super().__init__(agent, num_envs)
        self._tree = SumTree(self.window * num_envs)
        self._highest = 1.0  # New steps get the highest priority yet seen.
        self._known = range(0)  # The span as the tree last saw it.

    def restore(
        self, tick: int, episodes: Sequence[Sequence[BlockEpisode]], arrays: dict[str, Array]
    ) -> None:
        super().restore(tick, episodes, arrays)
        self._tree.set(np.arange(self._tree.size), arrays["replay/priorities"])
        self._highest = arrays["replay/highest_priority"].item()
        self._known = range(*arrays["replay/known_span"].tolist())

    def arrays(self) -> dict[str, Array]:
        return {
            "replay/priorities": self._tree.leaves.astype(np.float32),  # Exact: they are set from float32.
            "replay/highest_priority": np.array(self._highest),
            "replay/known_span": np.array([self._known.start, self._known.stop]),
        }

    def _leaves(self, emulators: Array, ticks: Array) -> Array:
        return ticks % self.window * self._num_envs + emulators

    def _catch_up(self) -> None:
        span, known = self.span, self._known
        expired = range(known.start, min(known.stop, span.start))
        fresh = range(max(known.stop, span.start), span.stop)
        for ticks, priority in ((expired, 0.0), (fresh, self._highest)):
            if ticks:
                leaves = self._leaves(np.arange(self._num_envs), np.arange(ticks.start, ticks.stop)[:, None])
                self._tree.set(leaves.ravel(), priority)
        self._known = span

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        self._catch_up()
        size, start = self._agent.batch_size, self._known.start
        strata = (np.arange(size) + rng.random((batches, size))) / size
        leaves = self._tree.find(strata.ravel())
        importance = self._tree.leaves[leaves].reshape(batches, size) ** -0.5
        importance /= importance.max(axis=1, keepdims=True)
        ticks = start + (leaves // self._num_envs - start) % self.window
        return Draw(leaves % self._num_envs, ticks, importance.ravel().astype(np.float32))

    def set_losses(self, draw: Draw, losses: Array) -> None:
        # A step may have left the window since it was drawn. A loss that is not finite stops the run soon.
        live = (draw.ticks >= self._known.start) & np.isfinite(losses)
        priorities = np.sqrt(np.abs(losses[live]) + np.float32(1e-10))
        self._tree.set(self._leaves(draw.emulators[live], draw.ticks[live]), priorities)
        self._highest = max(self._highest, float(priorities.max(initial=0)))
