"""Keeps frames on the device, so that a batch is sent there as only the ids of its frames.

Frames are stored as *tiles*: squares of 12 x 12 bytes that frames share (see `frames/tiles.py`). A frame is a
row of `numbers`, which are the indices of its tiles.
"""

import collections
import functools
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from batch_rl.agents.update import Lookup
from batch_rl.frames.tiles import Cut, Cutter, NoRoom, TiledFrames, Tiling, check_room
from batch_rl.replay.window import Window
from batch_rl.sampling.plan import FrameNumbers
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.gpus import RUNS_PER_DEVICE
from batch_rl.system.machine import spare_memory

_Arrays = TypeVar("_Arrays")

_FIRST_TILES = 1 << 18  # The ring of tiles starts with this many, and doubles as needed.
# Every write has this size, so that one compiled call makes them all.
_WRITE_TILES, _WRITE_FRAMES = 512, 256
_STEPS_AT_ONCE = 1024  # How many of a window's steps are cut into tiles at a time.


def device_budget(gigabytes: float | None) -> float:
    """Returns the bytes that frames may take on the device.

    The default is half of its free memory, divided among the runs that share the device.
    """
    if gigabytes is not None:
        return gigabytes * 1e9
    stats = jax.devices()[0].memory_stats() or {}  # The CPU back end has none.
    free = stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else spare_memory()
    return float(free / 2 / int(os.environ.get(RUNS_PER_DEVICE, "1")))


def check_images(spec: EnvironmentSpec) -> None:
    if spec.observation_dtype != "uint8" or len(spec.observation_shape) < 2:
        raise NoRoom("the observations are not images")


def streaming_note(reason: NoRoom) -> str:
    return f"Note: Batches are streamed to the device, and the replay stays on the host, since {reason}."


class DeviceFrames:
    """The device's counterpart of `TiledFrames`, for frames of bytes."""

    def __init__(self, tiles: jax.Array, numbers: jax.Array, shape: tuple[int, ...]):
        self._tiles, self._numbers = tiles, numbers
        self._take = _taker(shape)

    @classmethod
    def upload(cls, frames: TiledFrames) -> "DeviceFrames":
        tiles, numbers = _allocated(lambda: jax.device_put((frames.tiles, frames.numbers)))
        return cls(tiles, numbers, frames.shape)

    def lookup(self) -> Lookup:
        """Returns a function from ids to frames, to pass into a compiled call. The next write invalidates it."""
        return jax.tree_util.Partial(self._take, self._tiles, self._numbers)


class DeviceRing(DeviceFrames):
    """The newest frames of a stream, in two ring buffers: one of tiles, and one of each frame's tile numbers.

    Frames and tiles are numbered from the start of the stream. A ring's size is a power of two, so numbers that
    have wrapped around at 2**32 still find their place in it.
    """

    def __init__(self, shape: tuple[int, ...], frames: int, budget: float):
        """Starts with room for `frames` frames."""
        tiling, self._budget = Tiling.of(shape, np.uint8), budget
        frames = 1 << (frames + _WRITE_FRAMES).bit_length()
        tiles = min(_FIRST_TILES, max(2 * _WRITE_TILES, frames * 8))
        check_room(tiles * tiling.tile_bytes + frames * tiling.per_frame * 4, budget)
        super().__init__(
            _allocated(lambda: jnp.zeros((tiles, tiling.tile_bytes), jnp.uint8)),
            _allocated(lambda: jnp.zeros((frames, tiling.per_frame), jnp.uint32)),
            shape,
        )
        self.frames = self.tiles = 0  # How many of each have been appended so far.

    def append(self, cut: Cut, oldest_frame: int, oldest_tile: int) -> None:
        """Adds frames. It may overwrite frames before `oldest_frame` and tiles before `oldest_tile`.

        A ring doubles if it would otherwise lose newer ones. If that raises NoRoom, nothing has been overwritten.
        """
        while self.tiles + len(cut.new_tiles) + _WRITE_TILES - oldest_tile > len(self._tiles):
            self._tiles = self._doubled(self._tiles)
        while self.frames + len(cut.numbers) + _WRITE_FRAMES - oldest_frame > len(self._numbers):
            self._numbers = self._doubled(self._numbers)
        self._tiles = _written(self._tiles, self.tiles, cut.new_tiles, _WRITE_TILES)
        self._numbers = _written(self._numbers, self.frames, cut.numbers, _WRITE_FRAMES)
        self.tiles += len(cut.new_tiles)
        self.frames += len(cut.numbers)

    def _doubled(self, ring: jax.Array) -> jax.Array:
        """Returns a ring of twice the size, with the same entries.

        Each entry belongs at its old index or one old size further on, and two copies of the ring cover both.
        """
        check_room(self._tiles.nbytes + self._numbers.nbytes + 2 * ring.nbytes, self._budget)
        return _allocated(lambda: jnp.concatenate([ring, ring]))


class _Mark(NamedTuple):
    """Records that the frames added from `tick` on have ids of at least `frame`, and use no tile before `tile`.

    The oldest mark that is still needed says how much of the device's rings may be overwritten.
    """

    tick: int
    frame: int
    tile: int


class DeviceWindow:
    """The frame store that holds a copy of a window's frames in a ring on the device. The host keeps only their ids.

    The copy is brought up to date only when a draw needs a step that it lacks. In a window of a million steps, that
    happens every few hundred steps. A resumed run fills it in the same way.
    """

    def __init__(self, window: Window, spec: EnvironmentSpec, steps: int, budget: float):
        """Makes room for `steps` steps, or raises NoRoom."""
        check_images(spec)
        self._num_envs, self._stack = window.num_envs, spec.stack_size
        self.ring = DeviceRing(spec.observation_shape, steps, budget)
        self._cutter = Cutter(Tiling.of(spec.observation_shape, spec.observation_dtype))
        # The ids of each step's state and of the frame after it. A step's row is its number, wrapped around.
        self._ids = np.zeros(((window.size + 1) * window.num_envs, self._stack + 1), np.uint32)
        self._copied = 0  # The first tick that the copy lacks.
        self._marks: collections.deque[_Mark] = collections.deque()
        # The oldest tick that the previous draw could hold. Its frames must stay until it is learned from.
        self._needed = 0

    def catch_up(self, window: Window, end: int) -> None:
        """Copies the frames of the ticks before `end`, or raises NoRoom. Call it for each draw."""
        oldest = window.ticks.start  # Steps that left the window before any draw needed them are skipped.
        step = max(1, _STEPS_AT_ONCE // self._num_envs)
        for tick in range(max(self._copied, oldest), end, step):
            self._copy(range(tick, min(tick + step, end)), window)
        self._needed = oldest

    def ids(self, numbers: Array) -> FrameNumbers:
        """Gives frames their ids in the ring, for transitions that begin at the steps with these numbers."""
        return lambda later: self._ids.take((numbers + later * self._num_envs) % len(self._ids), axis=0)

    def _copy(self, ticks: range, window: Window) -> None:
        ring, stack, marks = self.ring, self._stack, self._marks
        marks.append(_Mark(ticks.start, ring.frames, self._cutter.oldest))
        frames, count = [], ring.frames
        for emulator, episode, steps, place in window.pieces(ticks):
            own_ticks = ticks.start + np.arange(place.start, place.stop)
            rows = (own_ticks * self._num_envs + emulator) % len(self._ids)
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


def _allocated(allocate: Callable[[], _Arrays]) -> _Arrays:
    """Calls `allocate`. Raises NoRoom if memory runs out, as it can if another process has taken some."""
    try:
        return jax.block_until_ready(allocate())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise NoRoom("the device has run out of memory") from error


@functools.cache  # Returning the same function object for a shape lets JAX reuse its compiled code.
def _taker(shape: tuple[int, ...]) -> Callable[[jax.Array, jax.Array, jax.Array], jax.Array]:
    def take(tiles: jax.Array, numbers: jax.Array, ids: jax.Array) -> jax.Array:
        found = tiles[numbers[ids.ravel() % np.uint32(len(numbers))] % np.uint32(len(tiles))]
        return Tiling.of(shape, np.uint8).assemble(found).reshape(*ids.shape, *shape)

    return take


def _written(ring: jax.Array, first: int, rows: Array, size: int) -> jax.Array:
    """Writes rows in pieces of `size`. The last piece's padding lands on places that are free."""
    for start in range(0, len(rows), size):
        piece = np.zeros((size, rows.shape[1]), rows.dtype)
        piece[: len(rows) - start] = rows[start : start + size]
        ring = _write(ring, np.uint32((first + start) % len(ring)), piece)
    return ring


@functools.partial(jax.jit, donate_argnums=0)
def _write(ring: jax.Array, first: jax.Array, piece: jax.Array) -> jax.Array:
    """Writes `piece` into the ring from index `first` on, wrapping around at the end.

    It updates two slices, because a deterministic GPU may run a scatter one row at a time.
    """
    size, last = len(piece), np.uint32(len(ring) - len(piece))
    for start in (jnp.minimum(first, last), np.uint32(0)):  # The second takes what wraps around.
        rows = (start + jnp.arange(size, dtype=jnp.uint32) - first) % np.uint32(len(ring))
        old = jax.lax.dynamic_slice_in_dim(ring, start, size)
        new = jnp.where((rows < size)[:, None], piece[rows % size], old)
        ring = jax.lax.dynamic_update_slice_in_dim(ring, new, start, axis=0)
    return ring
