"""Turns the last two screens of a step into the frame that the agent sees.

A screen is the emulator's full-size picture. The frame is the pixelwise maximum of two screens, resized.
"""

import ctypes
import functools
import threading
from typing import Any, Protocol

import numpy as np

from batch_rl.frames import native
from batch_rl.frames.resize import Shape, area_taps, by_area, resize
from batch_rl.system.arrays import Array

_ALL_CHUNKS = np.uint32(2**32 - 1)  # See `Chunks` in csrc/screens.cc.


class Display(Protocol):
    """The methods of ALE that show its screen."""

    def getScreenDims(self) -> Shape: ...
    def getScreen(self, colours: Array, /) -> None: ...
    def getScreenGrayscale(self, greys: Array, /) -> None: ...


class Screens(Protocol):
    """Holds two screens of a display, numbered 0 and 1. Both are black at first."""

    def take(self, which: int) -> None:
        """Replaces a screen with what the display is showing."""

    def blank(self, which: int) -> None: ...
    def frame(self) -> Array: ...


class PlainScreens:
    def __init__(self, display: Display, shape: Shape):
        self._display, self._shape = display, shape
        self._greys = np.zeros((2, *display.getScreenDims()), np.uint8)

    def take(self, which: int) -> None:
        self._display.getScreenGrayscale(self._greys[which])

    def blank(self, which: int) -> None:
        self._greys[which] = 0

    def frame(self) -> Array:
        return resize(np.maximum(*self._greys), self._shape)


class _NewestScreen(threading.local):
    """Room for a display's screen, with its address. A thread's emulators share it, so that it stays in the cache."""

    def __init__(self, shape: Shape):
        screen = np.zeros(shape, np.uint8)
        self.screen = screen, native.address(screen)


_newest_screen = functools.cache(_NewestScreen)


class NativeScreens(PlainScreens):
    """Makes frames in native code, and redoes only the parts that have changed, which in most games are few.

    It reads the screen as palette indices, which ALE gives in a sixteenth of the time that greys take. It asks ALE
    for a colour's grey only when that colour first appears.
    """

    def __init__(self, display: Display, shape: Shape, library: ctypes.CDLL):
        super().__init__(display, shape)
        self._library = library
        height, width = display.getScreenDims()
        self._palette = np.full(256, -1, np.int16)
        self._shown = _newest_screen((height, width))
        self._stale, self._changed = np.ones((2, height), np.bool_), np.full(height, _ALL_CHUNKS)
        self._frame = np.zeros(shape, np.uint8)
        down, across = area_taps(height, shape[0]), area_taps(width, shape[1])
        # In the order of `struct Screens` in csrc/screens.cc, which says what each one is.
        self._struct = native.Struct(
            *(height, width, *shape),
            *(len(down.source), down.source, down.weight),
            *(len(across.source), across.source, across.weight),
            *(self._palette, np.zeros_like(self._greys), self._greys),
            *(self._stale, self._changed),
            np.zeros(width, np.uint8),
            np.zeros((height, shape[1]), np.float32),
            np.zeros(shape[1], np.float32),
            self._frame,
        )

    def take(self, which: int) -> None:
        shown, address = self._shown.screen
        self._display.getScreen(shown)
        if not self._library.take_screen(self._struct.address, address, which):
            greys = np.empty_like(shown)
            self._display.getScreenGrayscale(greys)
            self._palette[shown] = greys
            self._library.take_screen(self._struct.address, address, which)

    def blank(self, which: int) -> None:
        super().blank(which)
        self._stale[which], self._changed[:] = True, _ALL_CHUNKS

    def frame(self) -> Array:
        self._library.shrink_screens(self._struct.address)
        return self._frame.copy()


class Mirrored:
    """Keeps several `Screens` in step by passing each call to all of them. `frame` returns the first one's frame."""

    def __init__(self, *parts: Screens):
        self._parts = parts

    def take(self, which: int) -> None:
        for part in self._parts:
            part.take(which)

    def blank(self, which: int) -> None:
        for part in self._parts:
            part.blank(which)

    def frame(self) -> Array:
        return self._parts[0].frame()


class _Colour(Mirrored):
    """Makes colour frames. Red, green and blue are each max-pooled and resized as a grey screen is."""

    def frame(self) -> Array:
        return np.stack([part.frame() for part in self._parts], axis=-1)


class _Channel:
    """A display whose grey is one channel of ALE's colour screen."""

    def __init__(self, ale: Any, channel: int):
        self._ale, self._channel = ale, channel
        self.getScreenDims, self.getScreen = ale.getScreenDims, ale.getScreen

    def getScreenGrayscale(self, greys: Array, /) -> None:
        greys[:] = self._ale.getScreenRGB()[..., self._channel]


def screens_for(display: Display, shape: Shape) -> Screens:
    """Returns the fastest `Screens` available for frames of `shape`: (height, width), or (height, width, 3)."""
    if len(shape) == 3:
        return _Colour(*(screens_for(_Channel(display, channel), shape[:2]) for channel in range(3)))
    if (library := native.library()) and by_area(display.getScreenDims(), shape):
        return NativeScreens(display, shape, library)
    return PlainScreens(display, shape)
