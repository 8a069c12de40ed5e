"""Fixed replay: batches from a dataset that no longer changes."""

from collections.abc import Sequence

import jax
import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.dataset.gather import Gather
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.replay.source import Draw


class FixedReplay:
    """A batch source that samples uniformly from all of a dataset's steps."""

    def __init__(self, agent: Agent, data: Dataset):
        self._agent = agent
        self._index = step_index(data)

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        picks = self._index.draw(rng, batches * self._agent.batch_size)
        return Draw(Gather(picks, self._agent.update_horizon, self._agent.gamma))

    def take_losses(self, draw: Draw, losses: Sequence[jax.Array]) -> None:
        """Uniform sampling has no use for them."""

    def preload(self) -> None:
        """Reads the shards into memory, still compressed."""
        self._index.preload()
