"""Prioritised replay (Schaul et al. 2016), as Dopamine does it."""

from collections.abc import Sequence

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.replay.source import Draw, Losses
from batch_rl.replay.uniform import UniformReplay
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.storage.episode import EpisodeLog
from batch_rl.system.arrays import Array

_FAN_OUT = 32


class SumTree:
    """A sum tree with wide nodes, so that numpy walks a whole batch down it at once."""

    def __init__(self, size: int):
        self.size = size
        # From the leaves up to a single row. Entry i of a level is the sum of row i of the level below.
        self._levels: list[Array] = []
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))

    @property
    def leaves(self) -> Array:
        return self._levels[0].reshape(-1)[: self.size]

    def set(self, indices: Array, values: Array | float) -> None:
        self.leaves[indices] = values
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            # Summed afresh, not adjusted: the tree is then a function of its leaves, and resumes exactly.
            indices = indices // _FAN_OUT
            indices = np.unique(indices) if len(indices) > 1024 else indices
            level.reshape(-1)[indices] = below[indices].sum(axis=1)

    def find(self, shares: Array) -> Array:
        """Returns the index of the leaf at each of these fractions, in [0, 1), of the cumulative sum.

        A leaf whose value is zero is never returned.
        """
        rows = np.arange(len(shares))
        indices = np.zeros(len(shares), np.int64)
        rest = shares * self._levels[-1].sum()
        for level in reversed(self._levels):
            children = level[indices]
            ends = children.cumsum(axis=1)
            rest = np.clip(rest, 0, np.nextafter(ends[:, -1], 0))  # Rounding must not step outside the node.
            child = (ends > rest[:, None]).argmax(axis=1)
            rest -= ends[rows, child] - children[rows, child]
            indices = indices * _FAN_OUT + child
        return indices


class PrioritizedReplay(UniformReplay):
    """A batch source that draws each of the newest steps in proportion to its priority.

    A step's priority is the square root of its latest loss, up to any `max_priority`. To correct the bias of that
    sampling, its loss is weighted by 1 / sqrt(priority), scaled so that the largest weight in each batch is 1.
    """

    def __init__(self, agent: Agent, num_envs: int, planned_steps: int = 0):
        super().__init__(agent, num_envs, planned_steps)
        self._tree = SumTree(self.size * num_envs)  # A step's leaf is its number, wrapped around.
        self._cap = np.float32(agent.max_priority or np.inf)
        self._highest = min(1.0, float(self._cap))  # New steps get the highest priority yet seen.
        self._known = range(0)  # The ticks that have priorities in the tree: `span` at the last draw.

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        self._catch_up()
        size, first = self._own_rows, self._known.start * self.num_envs
        strata = (np.arange(size) + rng.random((batches, size))) / size
        leaves = self._tree.find(strata.ravel())
        importance = self._tree.leaves[leaves].reshape(batches, size) ** -0.5
        importance /= importance.max(axis=1, keepdims=True)
        numbers = first + (leaves - first) % self._tree.size
        draw = self._draw_at(numbers)
        return draw._replace(importance=importance.ravel().astype(np.float32), places=numbers)

    def take_losses(self, draw: Draw, losses: Losses) -> None:
        assert draw.places is not None
        values = np.concatenate(jax.device_get(losses))
        # A step may have left the window since it was drawn. A loss that is not finite stops the run soon.
        live = (draw.places >= self._known.start * self.num_envs) & np.isfinite(values)
        priorities = np.minimum(np.sqrt(np.abs(values[live]) + np.float32(1e-10)), self._cap)
        self._tree.set(draw.places[live] % self._tree.size, priorities)
        self._highest = max(self._highest, float(priorities.max(initial=0)))

    def _catch_up(self) -> None:
        """Gives the tree the steps that have entered the span, and clears those that have left it."""
        span, known = self.span, self._known
        expired = range(known.start, min(known.stop, span.start))
        fresh = range(max(known.stop, span.start), span.stop)
        for ticks, priority in ((expired, 0.0), (fresh, self._highest)):
            if ticks:
                numbers = np.arange(ticks.start * self.num_envs, ticks.stop * self.num_envs)
                self._tree.set(numbers % self._tree.size, priority)
        self._known = span

    def arrays(self) -> dict[str, Array]:
        return {
            **super().arrays(),
            "replay/priorities": self._tree.leaves.astype(np.float32),  # Exact: they are set from float32.
            "replay/highest_priority": np.array(self._highest),
            "replay/known_span": np.array([self._known.start, self._known.stop]),
        }

    def restore(self, checkpoint: Checkpoint, playing: Sequence[EpisodeLog]) -> None:
        super().restore(checkpoint, playing)
        arrays = checkpoint.saved.arrays
        self._tree.set(np.arange(self._tree.size), arrays["replay/priorities"])
        self._highest = arrays["replay/highest_priority"].item()
        self._known = range(*arrays["replay/known_span"].tolist())
