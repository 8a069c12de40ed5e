"""Turns the last two screens of a step into its frame: each pixel's lighter grey, and then a smaller size."""

import ctypes
from typing import Protocol

import numpy as np

from batch_rl.frames import native
from batch_rl.frames.resize import Shape, area_taps, by_area, resize
from batch_rl.system.arrays import Array


class Display(Protocol):
    """The methods of ALE that show its screen."""

    def getScreenDims(self) -> Shape: ...
    def getScreen(self, colours: Array, /) -> None: ...
    def getScreenGrayscale(self, greys: Array, /) -> None: ...


class Screens:
    """Holds two screens of a display, numbered 0 and 1. Both are black at first."""

    def __init__(self, display: Display, shape: Shape):
        self._display, self._shape = display, shape
        self._greys = np.zeros((2, *display.getScreenDims()), np.uint8)

    def take(self, which: int) -> None:
        """Replaces a screen with what the display shows now."""
        self._display.getScreenGrayscale(self._greys[which])

    def blank(self, which: int) -> None:
        self._greys[which] = 0

    def frame(self) -> Array:
        return resize(np.maximum(*self._greys), self._shape)


class NativeScreens(Screens):
    """Works only on the rows that have changed, which in most games are few.

    It reads the screen as colours, which takes ALE a sixteenth of the time of greys, and learns each colour's grey
    from ALE when that colour first appears.
    """

    def __init__(self, display: Display, shape: Shape, library: ctypes.CDLL):
        super().__init__(display, shape)
        self._library = library
        height, width = display.getScreenDims()
        self._palette = np.full(256, -1, np.int16)
        self._shown = np.zeros((height, width), np.uint8)
        self._stale, self._changed = np.ones((2, height), np.bool_), np.ones(height, np.bool_)
        self._frame = np.zeros(shape, np.uint8)
        down, across = area_taps(height, shape[0]), area_taps(width, shape[1])
        # In the order of `struct Screens` in csrc/screens.cc, which says what each one is.
        self._fields = (
            *(height, width, *shape, len(down.source), *down, len(across.source), *across),
            *(
                self._palette,
                self._shown,
                np.zeros_like(self._greys),
                self._greys,
                self._stale,
                self._changed,
            ),
            np.zeros(width, np.uint8),
            np.zeros((height, shape[1]), np.float32),
            np.zeros(shape[1], np.float32),
            self._frame,
        )
        self._struct = np.array([native.address(f) if isinstance(f, np.ndarray) else f for f in self._fields])
        self._address = native.address(self._struct)

    def take(self, which: int) -> None:
        self._display.getScreen(self._shown)
        if not self._library.take_screen(self._address, which):
            greys = np.empty_like(self._shown)
            self._display.getScreenGrayscale(greys)
            self._palette[self._shown] = greys
            self._library.take_screen(self._address, which)

    def blank(self, which: int) -> None:
        super().blank(which)
        self._stale[which] = self._changed[:] = True

    def frame(self) -> Array:
        self._library.shrink_screens(self._address)
        return self._frame.copy()


def screens_for(display: Display, shape: Shape) -> Screens:
    """The fastest kind that this install has for these sizes."""
    if (library := native.library()) and by_area(display.getScreenDims(), shape):
        return NativeScreens(display, shape, library)
    return Screens(display, shape)
