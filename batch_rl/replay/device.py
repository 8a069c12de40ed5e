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
from batch_rl.replay.window import Played, Window
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.gpus import RUNS_PER_DEVICE, free_gpu_memory
from batch_rl.system.machine import spare_memory

_Arrays = TypeVar("_Arrays")

_FIRST_TILES = 1 << 18  # The ring of tiles starts with this many, and doubles as needed.
# A ring is written a whole page at a time, so that one compiled call makes all its writes. Both are powers of two.
_PAGE_TILES, _PAGE_FRAMES = 256, 256
_STEPS_AT_ONCE = 1024  # How many of a resumed window's steps are cut into tiles at a time.


def device_budget(gigabytes: float | None) -> float:
    """Returns the bytes that frames may take on the device.

    The default is half of its free memory, divided among the runs that share the device.
    """
    if gigabytes is not None:
        return gigabytes * 1e9
    stats = jax.devices()[0].memory_stats() or {}  # The CPU back end has none.
    free = stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else spare_memory()
    if (
        stats and (untaken := free_gpu_memory()) is not None
    ):  # JAX's limit takes no account of other processes.
        reserved = max(0, stats.get("pool_bytes", 0) - stats["bytes_in_use"])
        free = min(free, untaken + reserved)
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
        self._lookup: Lookup | None = None

    @classmethod
    def upload(cls, frames: TiledFrames) -> "DeviceFrames":
        tiles, numbers = _allocated(lambda: jax.device_put((frames.tiles, frames.numbers)))
        return cls(tiles, numbers, frames.shape)

    def lookup(self) -> Lookup:
        """Returns a function from ids to frames, to pass into a compiled call. The next write invalidates it."""
        self._lookup = self._lookup or jax.tree_util.Partial(self._take, self._tiles, self._numbers)
        return self._lookup


class DeviceRing(DeviceFrames):
    """The newest frames of a stream, in two ring buffers: one of tiles, and one of each frame's tile numbers.

    Frames and tiles are numbered from the start of the stream. A ring's size is a power of two, so numbers that
    have wrapped around at 2**32 still find their place in it.
    """

    def __init__(self, shape: tuple[int, ...], frames: int, budget: float):
        """Starts with room for `frames` frames."""
        tiling, self._budget = Tiling.of(shape, np.uint8), budget
        frames = 1 << (frames + _PAGE_FRAMES).bit_length()
        tiles = min(_FIRST_TILES, max(2 * _PAGE_TILES, frames * 8))
        check_room(tiles * tiling.tile_bytes + frames * tiling.per_frame * 4, budget)
        super().__init__(
            _allocated(lambda: jnp.zeros((tiles, tiling.tile_bytes), jnp.uint8)),
            _allocated(lambda: jnp.zeros((frames, tiling.per_frame), jnp.uint32)),
            shape,
        )
        self.frames = self.tiles = 0  # How many of each have been appended so far.
        self._tile_page = np.zeros((_PAGE_TILES, tiling.tile_bytes), np.uint8)
        self._number_page = np.zeros((_PAGE_FRAMES, tiling.per_frame), np.uint32)

    def append(self, cut: Cut, oldest_frame: int, oldest_tile: int) -> None:
        """Adds frames. It may overwrite frames before `oldest_frame` and tiles before `oldest_tile`.

        A ring doubles if it would otherwise lose newer ones. If that raises NoRoom, nothing has been overwritten.
        """
        self._lookup = None
        while self.tiles + len(cut.new_tiles) + _PAGE_TILES - oldest_tile > len(self._tiles):
            self._tiles = self._doubled(self._tiles)
        while self.frames + len(cut.numbers) + _PAGE_FRAMES - oldest_frame > len(self._numbers):
            self._numbers = self._doubled(self._numbers)
        self._tiles = _written(self._tiles, self.tiles, cut.new_tiles, self._tile_page)
        self._numbers = _written(self._numbers, self.frames, cut.numbers, self._number_page)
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

    It must be told of ticks and episodes when the window is. Their tiles wait on the host until a draw needs them, or
    they fill a page. If it raises NoRoom, the draws that were made so far stay valid.
    """

    def __init__(self, window: Window, steps: int, budget: float):
        """Makes room for `steps` steps and copies those that the window has, or raises NoRoom."""
        spec = window.newest_episodes[0].spec
        check_images(spec)
        self._window, self._num_envs, self._stack = window, window.num_envs, spec.stack_size
        self.ring = DeviceRing(spec.observation_shape, steps, budget)
        self._cutter = Cutter(Tiling.of(spec.observation_shape, spec.observation_dtype))
        # The ids of each step's state and of the frame after it. A step's row is its number, wrapped around.
        self.ids = np.zeros(((window.size + 1) * window.num_envs, self._stack + 1), np.uint32)
        self._states = np.zeros((window.num_envs, self._stack), np.uint32)  # The ids of the next tick's.
        self._waiting: list[Cut] = []  # Frames that have ids, and are not in the ring yet.
        self._next_id = 0
        # The first tick that the ring lacks, and that has no ids.
        self._sent = self._added = window.ticks.start
        self._marks: collections.deque[_Mark] = collections.deque()
        # The oldest tick that the last draw could hold, if there was one. Its frames stay until it is learned from.
        self._needed: int | None = None
        self._copy_window()

    def begin(self, episode: EpisodeLog, ended: Played) -> None:
        """Takes an emulator's next episode, and the one that the last tick `ended`."""
        last = ((self._added - 1) * self._num_envs + episode.emulator) % len(self.ids)
        self.ids[last, -1:] = self._cut(ended.rows(ended.length + self._stack - 1, 1))
        self._states[episode.emulator] = self._cut(episode.rows(0, self._stack))

    def add(self, frames: Array) -> None:
        """Takes the frames after the next ticks, as (ticks, emulators, *frame)."""
        if self._next_id - self.ring.frames >= _PAGE_FRAMES:
            self._send()
        ids = np.concatenate([self._states, self._cut(frames).reshape(len(frames), -1).T], axis=1)
        self._set_ids(self._added * self._num_envs + np.arange(self._num_envs), ids)
        self._states, self._added = ids[:, -self._stack :], self._added + len(frames)

    def catch_up(self, end: int) -> None:
        """Makes sure that the ring has the frames of the ticks before `end`. Call it for each draw."""
        if end > self._sent:
            self._send()
        self._needed = self._window.ticks.start

    def _cut(self, frames: Array) -> Array:
        """Cuts frames into tiles for the ring, and returns their ids."""
        if not self._waiting:
            self._marks.append(_Mark(self._added, self._next_id, self._cutter.oldest))
        self._waiting.append(cut := self._cutter.cut(frames))
        self._next_id += len(cut.numbers)
        return np.arange(self._next_id - len(cut.numbers), self._next_id)

    def _set_ids(self, firsts: Array, ids: Array) -> None:
        """Row i of `ids` has the state of the step with the number `firsts[i]`, and then a frame for each step."""
        steps = np.arange(ids.shape[1] - self._stack)[-self._window.size - 1 :]
        rows = (firsts[:, None] + steps * self._num_envs) % len(self.ids)
        self.ids[rows] = ids.take(steps[:, None] + np.arange(self._stack + 1), axis=1)

    def _send(self) -> None:
        """Moves the waiting frames to the ring."""
        self._cutter.check_repeats()
        marks, needed = self._marks, self._window.ticks.start if self._needed is None else self._needed
        # Keep `stack` more ticks than are needed, since a state includes the frames of earlier steps.
        while len(marks) > 1 and marks[1].tick <= needed - self._stack:
            marks.popleft()
        self.ring.append(Cut.join(self._waiting), marks[0].frame, marks[0].tile)
        self._waiting, self._sent = [], self._added

    def _copy_window(self) -> None:
        window, stack, width = self._window, self._stack, self._num_envs
        at_once = max(1, _STEPS_AT_ONCE // width)
        for first in window.ticks[::at_once]:
            ticks = range(first, min(first + at_once, window.tick))
            for emulator, episode, steps, place in window.pieces(ticks):
                # The first step's state is already on the device, if the step before it is.
                known = stack if steps.start and first > window.ticks.start else 0
                new = self._cut(episode.rows(steps.start + known, len(steps) + stack - known))
                ids = np.concatenate([self._states[emulator, :known], new])
                self._set_ids(np.array([ticks[place.start] * width + emulator]), ids[None])
                self._states[emulator] = ids[-stack:]
            self._added = ticks.stop
            self._send()
        for emulator, episode in enumerate(window.newest_episodes):
            self._states[emulator] = self._cut(episode.rows(episode.length, stack))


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


def _written(ring: jax.Array, first: int, rows: Array, page: Array) -> jax.Array:
    """Writes rows from index `first` on. `page` is the host's copy of the page in which the last write ended.

    The rest of the last page lands on places that are free.
    """
    while len(rows):
        filled = first % len(page)
        count = min(len(rows), len(page) - filled)
        page[filled : filled + count] = rows[:count]
        # JAX may still be reading its arguments after the call has returned.
        ring = _write(ring, np.uint32((first - filled) % len(ring)), page.copy())
        first, rows = first + count, rows[count:]
    return ring


@functools.partial(jax.jit, donate_argnums=0)
def _write(ring: jax.Array, first: jax.Array, page: jax.Array) -> jax.Array:
    """Updates a slice, because a deterministic GPU may run a scatter one row at a time."""
    return jax.lax.dynamic_update_slice_in_dim(ring, page, first, axis=0)
