"""Keeps a copy of the frames of an online replay's window on the device. `window.py` defines windows and ticks.

The copy is brought up to date only when a draw needs a step that it lacks. In a window of a million steps, that
happens every few hundred steps. A resumed run fills it in the same way.
"""

import collections
from typing import NamedTuple

import numpy as np

from batch_rl.frames.tiles import Cutter, Tiling
from batch_rl.replay.device import DeviceRing, check_images
from batch_rl.replay.window import Window
from batch_rl.sampling.plan import FrameNumbers
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array

_STEPS_AT_ONCE = 1024


class _Mark(NamedTuple):
    """Records that the frames added from `tick` on have ids of at least `frame`, and use no tile before `tile`.

    The oldest mark that is still needed says how much of the device's rings may be overwritten.
    """

    tick: int
    frame: int
    tile: int


class DeviceWindow:
    """The frame store that holds a window's frames in a ring on the device. The host keeps only their ids."""

    def __init__(self, window: Window, spec: EnvironmentSpec, steps: int, budget: float):
        """Makes room for `steps` steps, or raises NoRoom."""
        check_images(spec)
        self._num_envs, self._stack = window.num_envs, spec.stack_size
        self.ring = DeviceRing(spec.observation_shape, steps, budget)
        self._cutter = Cutter(Tiling.of(spec.observation_shape, spec.observation_dtype))
        # For each step, the ids of its state's frames and of the frame after them. See `_rows` for the order.
        self._ids = np.zeros(((window.size + 1) * window.num_envs, self._stack + 1), np.uint32)
        self._copied = 0  # The first tick that the copy lacks.
        self._marks: collections.deque[_Mark] = collections.deque()
        # The oldest tick that the previous draw could hold. Its frames must stay, as it may not have been learned
        # from.
        self._needed = 0

    def catch_up(self, window: Window) -> None:
        """Copies the frames of all the steps that the window has put in its table, or raises NoRoom."""
        # Steps that left the window before any draw needed them are skipped.
        oldest, end = window.ticks.start, window.tabled.stop
        step = max(1, _STEPS_AT_ONCE // self._num_envs)
        for tick in range(max(self._copied, oldest), end, step):
            self._copy(range(tick, min(tick + step, end)), window)
        self._needed = oldest

    def ids(self, emulators: Array, ticks: Array) -> FrameNumbers:
        """Numbers frames by their ids in the ring, for transitions that begin at these emulators and ticks."""
        return lambda later: self._ids.take(self._rows(emulators, ticks + later), axis=0)

    def _rows(self, emulators: Array | int, ticks: Array) -> Array:
        return (ticks * self._num_envs + emulators) % len(self._ids)

    def _copy(self, ticks: range, window: Window) -> None:
        ring, stack, marks = self.ring, self._stack, self._marks
        marks.append(_Mark(ticks.start, ring.frames, self._cutter.oldest))
        frames, count = [], ring.frames
        for piece in window.pieces(ticks):
            episode, steps, rows = piece.episode, piece.steps, self._rows(piece.emulator, piece.ticks)
            # The first step's state is already on the device, if the step before it is.
            known = stack if steps.start and ticks.start == self._copied else 0
            frames.append(episode.rows(steps.start + known, len(steps) + stack - known))
            before = self._ids[rows[0] - self._num_envs, 1 : 1 + known]
            ids = np.concatenate([before, count + np.arange(len(frames[-1]))]) % 2**32
            self._ids[rows] = ids[np.arange(len(steps))[:, None] + np.arange(stack + 1)]
            count += len(frames[-1])
        cut = self._cutter.cut(np.concatenate(frames))
        self._cutter.check_repeats()
        # Keep `stack` more ticks than are needed, since a state includes the frames of earlier steps.
        while len(marks) > 1 and marks[1].tick <= self._needed - stack:
            marks.popleft()
        ring.append(cut, marks[0].frame, marks[0].tile)
        self._copied = ticks.stop
