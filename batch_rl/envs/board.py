"""The board: the memory in which a pool's emulators show their results, and the messages that go with it."""

import math
import mmap
import os
from typing import NamedTuple

import numpy as np

from batch_rl.frames.blocks import BLOCK_ROWS
from batch_rl.storage.episode import STEP
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array, aligned_empty

IDLE, RESET = -1, -2  # Commands that take an action's place: do nothing, or begin an episode.
_SLOT_LAPS = 16  # Slots are small, so a board that logs keeps this many times more of them than frames.

# One emulator's part in one tick.
SLOT = np.dtype(
    [
        ("step", STEP),  # Its reward is clipped, if the environment's are.
        ("probability", "f4"),
        ("stuck", "i8"),
        ("raw_reward", "f8"),
        ("lives", "i2"),
        ("lost_life", "?"),
        # These two are of the episode that is now being played, which after one's last step is the next.
        ("age", "i4"),  # The steps that it has taken.
        ("next_lives", "i2"),
    ]
)


class Commands(NamedTuple):
    """What the emulators are to do in a tick. Each list has an entry per emulator."""

    actions: list[int]
    probabilities: list[float]
    stuck: list[int]  # For how many frames the last action sticks.
    seeds: list[int]  # Used only to begin an episode, which an emulator does as soon as one ends.
    starts: dict[int, bytes]  # The states that RESET restores, for the emulators that have one.


class Report(NamedTuple):
    """The results of a tick that the board has no place for. Most ticks have few or none."""

    starts: dict[int, bytes]  # By emulator: the start state of each episode that has begun.
    # The other two are compressed, and stay empty unless the pool logs.
    blocks: list[tuple[int, bytes]]  # An emulator, and the next block of the episode that it played in.
    finals: dict[int, bytes]  # By emulator: the final frame of each episode that has ended.


class Ring:
    """An array whose rows are reused: `ring[tick]` is the row of that tick."""

    def __init__(self, rows: Array):
        self.rows, self.length = rows, len(rows)
        self._each = list(rows)

    def __getitem__(self, tick: int) -> Array:
        return self._each[tick % self.length]

    def is_full(self, tick: int) -> bool:
        """Whether this tick has the last row."""
        return tick % self.length == self.length - 1

    def last(self, count: int, tick: int) -> Array:
        """Returns the rows of the `count` ticks up to `tick`. None before that one may have made the ring full."""
        stop = tick % self.length + 1
        return self.rows[stop - count : stop]


class Board:
    """Two rings with a row for each of the last ticks: of `slots`, and of the `frames` that the emulators then showed.

    After an episode's last step, an emulator shows the next one's first frame. While it is idle, it shows the same
    frame again. With `logs`, a frame stays for as long as its block may take to be compressed and handed over.
    Nothing has to be copied at each tick: a reader may wait until the ring `is_full`, and take many at once.

    The board lies in the `file` with this descriptor if there is one, so that other processes can share it.
    """

    def __init__(self, spec: EnvironmentSpec, size: int, logs: bool, file: int | None = None):
        self.spec, self.size, self.logs = spec, size, logs
        self.tick = 0  # How many have finished, which only the pool counts. A reset counts as one.
        rows = max(spec.stack_size, BLOCK_ROWS * logs) + 2
        slot_rows, shape = rows * _SLOT_LAPS if logs else rows, (rows, size, *spec.observation_shape)
        frame_bytes = math.prod(shape) * np.dtype(spec.observation_dtype).itemsize
        total = frame_bytes + slot_rows * size * SLOT.itemsize
        if file is None:
            memory = aligned_empty((total,), np.uint8)
            memory[:] = 0
        else:
            os.ftruncate(file, total)
            memory = np.frombuffer(mmap.mmap(file, total), np.uint8)
        self.slots = Ring(memory[frame_bytes:].view(SLOT).reshape(slot_rows, size))
        self.frames = Ring(memory[:frame_bytes].view(spec.observation_dtype).reshape(shape))

    def block(self, emulator: int, first_tick: int, index: int) -> Array:
        """Returns a copy of a recent block of the episode whose first frame was last shown after `first_tick`.

        Its rows that have yet to be played mean nothing.
        """
        blanks = self.spec.stack_size - 1 - index * BLOCK_ROWS
        ticks = np.arange(first_tick - blanks, first_tick - blanks + BLOCK_ROWS)
        rows = self.frames.rows[ticks % self.frames.length, emulator]
        rows[: max(0, blanks)] = 0
        return rows
