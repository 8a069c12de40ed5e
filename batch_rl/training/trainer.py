"""The trainer: the part of a run that differs between online and offline training."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.settings import Config
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.runs.metrics import Record
from batch_rl.runs.store import Store
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.provenance import Platform
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag

# Receives the steps taken in this iteration, and a recent return if there is one. It may raise to stop the run.
OnStep = Callable[[int, float | None], None]


class Stopwatch:
    """Charges every moment of a loop to one of its parts, such as "acting"."""

    def __init__(self, parts: Iterable[str]):
        self.seconds = dict.fromkeys(parts, 0.0)
        self._last = time.perf_counter()

    def lap(self, part: str) -> None:
        """Charges the time since the last lap to `part`."""
        now = time.perf_counter()
        self.seconds[part] += now - self._last
        self._last = now


class Trainer(Protocol):
    config: Config
    policy: Policy  # Evaluation plays in the environment of its `spec`.
    manifest: Manifest  # The run's manifest before any iteration has finished.
    plan: list[str]  # Lines that tell the user what the run will do.
    notes: list[str]  # Anything else that the user should know before it starts.

    @property
    def parts(self) -> Sequence[str]:
        """The names under which an iteration's time is reported. They include "logging" and "evaluating"."""

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        """Gets ready for the iteration after the checkpoint's, or for the first if there is none."""

    def train(self, iteration: int, watch: Stopwatch, on_step: OnStep) -> Record:
        """Trains one iteration. Its metrics include `train_steps`, `updates`, and the run's `steps` so far."""

    def write_data(self, store: Store, platform: Platform) -> None:
        """Writes what the iteration logged."""

    def checkpoint(self) -> tuple[int, dict[str, Array]]:
        """Returns all that `start` needs to carry on from here: the tick that it has reached, and named arrays."""

    def weights(self) -> Weights:
        """Returns the acting weights, as a copy that later updates leave alone."""

    def close(self) -> None:
        """Ends the trainer's threads and processes."""
