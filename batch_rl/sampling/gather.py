"""Turns chosen steps into arrays of n-step transitions. Online and offline training share this."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple, Protocol

import numpy as np

from batch_rl.frames import native
from batch_rl.frames.blocks import BlockReads
from batch_rl.storage.episode import BlockEpisode
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array, aligned_empty

Pick = tuple[BlockEpisode, int]  # An episode, and a step of it.

# How many transitions a thread takes on per native call: when it works alone, and when several share the work.
_CLAIM, _SHARED_CLAIM = 256, 16


class Transitions(NamedTuple):
    """Transitions in their compact form, as they travel to the device."""

    # (B, W, *frame). The state is the first stack_size frames and the next state the last stack_size:
    # W is stack_size + 1 for one-step transitions, whose states overlap, and else 2 * stack_size.
    frames: Array
    action: Array  # (B,) int32
    reward: Array  # (B,) float32: the discounted sum over the transition's steps.
    discount: Array  # (B,) float32: gamma ** steps, whether or not the episode ended.
    terminal: Array  # (B,) bool: the game is over in the next state.
    truncated: Array  # (B,) bool: the episode was cut off in the next state.


class Gathering(Protocol):
    """A batch of transitions that have been chosen, but perhaps not yet read. `Gather` describes the methods."""

    def fill(self, count: int | None = None) -> None: ...
    def start(self, executor: Executor, threads: int) -> None: ...
    def result(self) -> Transitions: ...


class Gathered(NamedTuple):
    """A `Gathering` whose transitions have all been read already."""

    transitions: Transitions

    def fill(self, count: int | None = None) -> None:
        pass

    def start(self, executor: Executor, threads: int) -> None:
        pass

    def result(self) -> Transitions:
        return self.transitions


class Gather:
    """Reads a batch of transitions: piece by piece with `fill`, on other threads with `start`, or with `result`."""

    def __init__(
        self,
        spec: EnvironmentSpec,
        size: int,
        pick: Callable[[int], Pick],
        horizon: int,
        gamma: float,
        cuts: Mapping[int, int] | None = None,
    ):
        """Prepares to read `size` transitions of up to `horizon` steps each.

        `pick(i)` returns the episode and step at which transition i begins.

        `cuts` is for transitions that count as terminal though the game goes on, as when a life is lost. It maps the
        index of each such transition to its number of steps.
        """
        self._pick = pick
        self._cuts = cuts or {}
        self._stack = spec.stack_size
        self._frame_bytes = spec._frame_bytes
        self._width = self._stack + 1 if horizon == 1 else 2 * self._stack
        self._horizon = horizon
        self._gamma = gamma
        self._todo = iter(range(size))  # Shared by the threads: each number is claimed once.
        self._claim = _CLAIM
        self._helpers: list[Future[None]] = []
        self._out = Transitions(
            frames=aligned_empty((size, self._width, *spec.observation_shape), spec.observation_dtype),
            action=np.empty(size, np.int32),
            reward=np.empty(size, np.float32),
            discount=np.full(size, gamma**horizon, np.float32),
            terminal=np.zeros(size, np.bool_),
            truncated=np.zeros(size, np.bool_),
        )

    def fill(self, count: int | None = None) -> None:
        """Fills in the next `count` transitions, or all that are left."""
        todo = itertools.islice(self._todo, count)
        while numbers := list(itertools.islice(todo, self._claim)):
            self._fill(numbers)

    def _fill(self, numbers: Sequence[int]) -> None:
        reads = BlockReads(library) if (library := native.library()) else None
        overlaps = self._copy(numbers, reads)
        if reads and not reads.run(self._out.frames):
            self._copy(numbers, None)  # Read again in Python, which raises an error that names the damage.
        frames, length = self._out.frames.data.cast("B"), self._stack * self._frame_bytes
        for source, place in overlaps:
            frames[place : place + length] = frames[source : source + length]

    def _copy(self, numbers: Sequence[int], reads: BlockReads | None) -> list[tuple[int, int]]:
        """Fills in these transitions. If `reads` is given, their compressed frames are only queued in it.

        Where a next state overlaps its state, their frames are read once, and the caller must then copy the next
        state into place. Returns the source and target of each such copy, as byte offsets.
        """
        overlaps = []
        out, stack, size, gamma = self._out, self._stack, self._frame_bytes, self._gamma
        frames = out.frames.data.cast("B")
        for i in numbers:
            episode, step = self._pick(i)
            at = i * self._width * size
            if self._horizon == 1:
                steps = 1
                episode.copy_rows(step, stack + 1, frames, at, reads)
                out.reward[i] = episode.rewards[step]
            else:
                steps = min(self._cuts.get(i, self._horizon), episode.length - step)
                if steps <= stack:
                    episode.copy_rows(step, stack + steps, frames, at, reads)
                    overlaps.append((at + steps * size, at + stack * size))
                else:
                    episode.copy_rows(step, stack, frames, at, reads)
                    episode.copy_rows(step + steps, stack, frames, at + stack * size, reads)
                reward = 0.0
                for k in range(steps):  # Not `sum`, whose rounding depends on the version of Python.
                    reward += episode.rewards[step + k] * gamma**k
                out.reward[i], out.discount[i] = reward, gamma**steps
            out.action[i] = episode.actions[step]
            if self._cuts.get(i) == steps:
                out.terminal[i] = True
            elif episode.ended and step + steps == episode.length:
                (out.truncated if episode.truncated else out.terminal)[i] = True
        return overlaps

    def start(self, executor: Executor, threads: int) -> None:
        """Lets `threads` threads of the executor fill in transitions in the background."""
        self._claim = _SHARED_CLAIM
        self._helpers = [executor.submit(self.fill) for _ in range(threads)]

    def result(self) -> Transitions:
        """Fills in whatever is left, waits for any background threads, and returns the transitions."""
        self.fill()
        while self._helpers:
            if not (helper := self._helpers.pop()).cancel():
                helper.result()
        return self._out
