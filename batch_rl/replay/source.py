"""The batch source: all that a learner needs to know about where its batches come from."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from batch_rl.agents.update import Lookup
from batch_rl.sampling.gather import Gathering
from batch_rl.system.arrays import Array


class Frames(Protocol):
    """A store of frames, for batches that hold only the ids of their frames."""

    def lookup(self) -> Lookup:
        """Returns a function from the ids of frames to those frames."""


class Draw(NamedTuple):
    """Transitions that have been chosen. Their frames can be gathered later, and on any thread."""

    gather: Gathering  # `gather.result()` returns the batches, one after another.
    importance: Array | None = None  # The weight of each example's loss, if they are not all equal.
    places: Any = None  # Where the source found each example, for its own use in `take_losses`.
    frames: Frames | None = None  # If it is set, the batches hold only the ids of their frames.


class BatchSource(Protocol):
    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        """Chooses `batches` batches of `Agent.batch_size` transitions. All randomness must come from `rng`."""

    def take_losses(self, draw: Draw, losses: Sequence[jax.Array | Array]) -> None:
        """Receives the loss of each example of a draw, in pieces that are still on the device."""
