"""The batch source: all that a learner needs to know about where its batches come from."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import jax
import numpy as np

from batch_rl.agents.update import Lookup
from batch_rl.sampling.gather import Gathering
from batch_rl.sampling.packed import unpack
from batch_rl.sampling.plan import Transitions
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag

# The loss of each example of a draw, in pieces that are still on the device.
Losses = Sequence[jax.Array | Array]


class Packed(NamedTuple):
    """A `Gathering` with nothing to gather: its frames are on the device, and it has been packed for the way there."""

    packed: Array

    def fill(self, count: int | None = None) -> None: ...
    def start(self, executor: Executor, threads: int) -> None: ...
    def result(self) -> Transitions:
        return unpack(self.packed)[0]


class Draw(NamedTuple):
    """Transitions that have been chosen. Their frames can be gathered later, and on any thread."""

    gather: Gathering  # `gather.result()` returns the batches, one after another.
    # If it is set, the batches hold only the ids of their frames, and it returns the function that looks those up.
    lookup: Callable[[], Lookup] | None = None
    importance: Array | None = None  # The weight of each example's loss, if they are not all equal.
    places: Array | None = None  # Where the source found each example, for its own use in `take_losses`.

    def batches(self) -> Transitions | Array:
        """Gathers the batches, and returns them in the form that `Learner.learn` takes most quickly."""
        return self.gather.packed if isinstance(self.gather, Packed) else self.gather.result()


class BatchSource:
    def load(self, device_bytes: float, stop: StopFlag) -> None:
        """Gets the frames ready to be drawn. They may take this much of the device's memory."""

    def draw(self, rng: np.random.Generator, batches: int) -> Draw:
        """Chooses `batches` batches of `Agent.batch_size` transitions. All randomness must come from `rng`."""
        raise NotImplementedError

    def take_losses(self, draw: Draw, losses: Losses) -> None:
        """Receives the losses of a draw. Only a source with priorities has a use for them."""
