"""Prioritised replay (Schaul et al. 2016), as Dopamine does it."""

from collections.abc import Sequence

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.replay._sum_tree import SumTree
from batch_rl.replay.source import Draw
from batch_rl.replay.uniform import UniformReplay
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.storage.episode import EpisodeLog
from batch_rl.system.arrays import Array


class PrioritizedReplay(UniformReplay):
    """A batch source that draws each of the newest steps in proportion to its priority.

    A step's priority is the square root of its latest loss. To correct the bias of that sampling, its loss is
    weighted by 1 / sqrt(priority), scaled so that the largest weight in each batch is 1.
    """

    def __init__(self, agent: Agent, num_envs: int):
        super().__init__(agent, num_envs)
        self._tree = SumTree(self.size * num_envs)
        self._highest = 1.0  # New steps get the highest priority yet seen.
        self._known = range(0)  # The ticks that have priorities in the tree: `span` at the last draw.

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        self._catch_up()
        size, start = self._agent.batch_size, self._known.start
        strata = (np.arange(size) + rng.random((batches, size))) / size
        leaves = self._tree.find(strata.ravel())
        importance = self._tree.leaves[leaves].reshape(batches, size) ** -0.5
        importance /= importance.max(axis=1, keepdims=True)
        places = leaves % self.num_envs, start + (leaves // self.num_envs - start) % self.size
        return self._draw_at(*places)._replace(
            importance=importance.ravel().astype(np.float32), places=places
        )

    def take_losses(self, draw: Draw, losses: Sequence[jax.Array | Array]) -> None:
        (emulators, ticks), values = draw.places, np.concatenate(jax.device_get(losses))
        # A step may have left the window since it was drawn. A loss that is not finite stops the run soon.
        live = (ticks >= self._known.start) & np.isfinite(values)
        priorities = np.sqrt(np.abs(values[live]) + np.float32(1e-10))
        self._tree.set(self._leaves(emulators[live], ticks[live]), priorities)
        self._highest = max(self._highest, float(priorities.max(initial=0)))

    def _leaves(self, emulators: Array, ticks: Array) -> Array:
        return ticks % self.size * self.num_envs + emulators

    def _catch_up(self) -> None:
        """Gives the tree the steps that have entered the span, and clears those that have left it."""
        span, known = self.span, self._known
        expired = range(known.start, min(known.stop, span.start))
        fresh = range(max(known.stop, span.start), span.stop)
        for ticks, priority in ((expired, 0.0), (fresh, self._highest)):
            if ticks:
                leaves = self._leaves(np.arange(self.num_envs), np.arange(ticks.start, ticks.stop)[:, None])
                self._tree.set(leaves.ravel(), priority)
        self._known = span

    def arrays(self) -> dict[str, Array]:
        return {
            **super().arrays(),
            "replay/priorities": self._tree.leaves.astype(np.float32),  # Exact: they are set from float32.
            "replay/highest_priority": np.array(self._highest),
            "replay/known_span": np.array([self._known.start, self._known.stop]),
        }

    def restore(self, checkpoint: Checkpoint, playing: Sequence[EpisodeLog], tick: int) -> None:
        super().restore(checkpoint, playing, tick)
        arrays = checkpoint.saved.arrays
        self._tree.set(np.arange(self._tree.size), arrays["replay/priorities"])
        self._highest = arrays["replay/highest_priority"].item()
        self._known = range(*arrays["replay/known_span"].tolist())
