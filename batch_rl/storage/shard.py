"""Reads one shard, inflating only the blocks that are asked for."""

import gzip
import math
import os
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batch_rl.console.wording import format_bytes
from batch_rl.frames.blocks import BLOCK_ROWS, BlockFile
from batch_rl.storage.compression import Buffer, CompressionError, compress, inflate
from batch_rl.storage.episode import RAM_BYTES, BlockEpisode, count_blocks
from batch_rl.storage.files import damaged, parsing
from batch_rl.storage.layout import SHARD_FIELDS, RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, ShardInfo
from batch_rl.storage.npy import (
    HEADER_BYTES,
    archive_names,
    check_inflated,
    checksum,
    read_archive,
    read_npy_header,
)
from batch_rl.storage.shared import SharedArrays
from batch_rl.system.arrays import Array

MAX_ROWS = 20_000_000  # The most rows that are accepted from a shard whose size no manifest gives.
_TABLE_BYTES_PER_ROW = 4
_MAX_STATE_BYTES = 2**15  # ALE's saved states take about 8 kB.
# These arrays of a sidecar have no checksum in the manifest, so they are no part of a run's identity. Another
# libdeflate may pack the same frames into other sizes, and older releases wrote no running checksums.
UNLISTED = ("block_size", "running_checksum")
# The file has passed its own CRC by then, so its bytes are as someone wrote them.
_OF_ANOTHER = "does not match the manifest: it is of another shard, run or game"


def read_shard_array(path: Path, max_rows: int) -> Array:
    """Reads one of a shard's small files, which have a number of at most 8 bytes for each row."""
    most = 8 * max_rows + HEADER_BYTES
    with parsing(path), gzip.open(path) as file:
        if path.stat().st_size > 2 * most:
            raise ValueError(f"it is larger than the limit of {format_bytes(2 * most)} for {max_rows:,} rows")
        shape, dtype = read_npy_header(file)
        size = math.prod(shape) * dtype.itemsize
        check_inflated("it", size, most)
        # One byte more than there should be, which makes gzip reach the end and check its CRC.
        if len(data := file.read(size + 1)) > size:
            raise ValueError(f"it inflates past the limit of {format_bytes(size)} that its header sets")
        return np.frombuffer(data, dtype).reshape(shape)


def read_member(source: Path | Array, offsets: Array, member: int, size: int) -> Buffer:
    """Returns the `size` raw bytes of one gzip member of a file or of its bytes, checked against the member's CRC."""
    start, stop = offsets[member : member + 2].tolist()
    if isinstance(source, Path):
        # Opening per read costs a few microseconds, and is safe under threads, forks and `ulimit -n`.
        descriptor = os.open(source, os.O_RDONLY)
        try:
            packed: Buffer = os.pread(descriptor, stop - start, start)
        finally:
            os.close(descriptor)
    else:
        packed = source[start:stop].data
    if len(data := inflate(packed, size)) != size:
        raise ValueError(f"block {member} has the wrong size")
    return data


def sidecar_limits(spec: EnvironmentSpec, rows: int, episodes: int, names: Iterable[str]) -> dict[str, int]:
    """Returns the most bytes that each of these arrays can take, in the sidecar of a shard of that size."""
    larger = {
        "final_frame": episodes * spec._frame_bytes,
        "start_state": episodes * (_MAX_STATE_BYTES if spec.kind == "atari" else 8),
        "ram": (rows + episodes) * RAM_BYTES,
    }
    return {name: larger.get(name, 8 * (rows + episodes)) for name in names}


class EpisodeTable(NamedTuple):
    """A shard's episodes. Each array has one entry per episode."""

    first_row: Array
    length: Array
    raw_return: Array
    truncated: Array


class Shard:
    """Reads one shard. It loads each part on first use, checks it against the manifest, and keeps no file open."""

    def __init__(self, folder: RunFolder, manifest: Manifest, info: ShardInfo):
        self.folder, self.manifest = folder, manifest
        self.spec = manifest.environment
        self.missing = manifest.missing
        self.info = info
        self.platform = manifest.platform_of(info.index)
        self.frames_path = folder.shard_file("observation", info.index)
        self._sidecar = folder.sidecar(info.index)
        self._preloaded: Array | None = None
        self.shared: SharedArrays | None = None  # Where the large arrays go, if processes share them.

    def room_to_share(self) -> dict[str, int]:
        """Returns the bytes of shared memory to reserve for each of the large arrays.

        The sizes assume that an action fits in a byte and that final frames compress to half. An array that turns out
        larger is not shared.
        """
        info = self.info
        blocks = 2 + info.rows // BLOCK_ROWS + info.episodes * (2 + self.spec.stack_size // BLOCK_ROWS)
        final = info.episodes * self.spec._frame_bytes // 2 + 4096
        per_row = {"action": info.rows, "reward": 4 * info.rows}
        return {**per_row, "offsets": 8 * blocks, "fingerprints": 2 * blocks, "final": final}

    def _large(self, name: str, load: Callable[[], Array]) -> Array:
        return self.shared.get(name, load) if self.shared else load()

    def read_array(self, name: str) -> Array:
        """Reads and checks one of the shard's five small files in `replay_logs`, such as "action"."""
        path = self.folder.shard_file(name, self.info.index)
        values = read_shard_array(path, self.info.rows)
        if checksum(values) != self.info.checksums[name]:
            raise damaged(path, f"its checksum {_OF_ANOTHER}")
        return values

    def read_sidecar(self, *names: str) -> list[Array]:
        limits = sidecar_limits(self.spec, self.info.rows, self.info.episodes, names)
        arrays = read_archive(self._sidecar, limits)
        for name, values in arrays.items():
            if name not in UNLISTED and checksum(values) != self.info.checksums[name]:
                raise damaged(self._sidecar, f"the checksum of {name} {_OF_ANOTHER}")
        return list(arrays.values())

    def read_all_but_frames(self) -> Array:
        """Checks every file of the shard except its frames. Returns the compressed size of each gzip member."""
        for name in SHARD_FIELDS[1:]:
            self.read_array(name)
        return self.read_whole_sidecar()["block_size"]

    def read_whole_sidecar(self) -> dict[str, Array]:
        names = [*(name for name in self.info.checksums if name not in SHARD_FIELDS), "block_size"]
        names += ["running_checksum"] if self.running_checksums else []
        return dict(zip(names, self.read_sidecar(*names), strict=True))

    def start_states(self) -> list[bytes]:
        """Returns each episode's start state: ALE's state before the reset, or Gymnasium's reset seed."""
        states, offsets = self.read_sidecar("start_state", "start_state_offset")
        return [part.tobytes() for part in np.split(states, offsets[1:-1])]

    @cached_property
    def table(self) -> EpisodeTable:
        names = ("episode_first_row", "episode_length", "episode_return", "episode_truncated")
        table, info = EpisodeTable(*self.read_sidecar(*names)), self.info
        # Native code relies on these checks, and on those of `_per_row` and `_read_offsets`.
        if (
            any(column.shape != (info.episodes,) for column in table)
            or table.length.dtype != np.int64
            or not ((table.length > 0) & (table.length <= info.steps)).all()
            or table.length.sum() != info.steps
        ):
            raise damaged(self._sidecar, "its episodes are not those that the manifest counts")
        return table

    @cached_property
    def episode_rows(self) -> Array:
        """How many rows each episode has, including its blank ones."""
        return self.table.length + self.spec.stack_size - 1

    @cached_property
    def actions(self) -> Array:
        return self._large("action", lambda: _narrowed(self._per_row("action"), np.int32))

    @cached_property
    def rewards(self) -> Array:
        return self._large("reward", lambda: _narrowed(self._per_row("reward"), np.float32))

    def _per_row(self, name: str) -> Array:
        if (values := self.read_array(name)).shape != (self.episode_rows.sum(),):
            path = self.folder.shard_file(name, self.info.index)
            raise damaged(path, "its rows are not those of the episodes")
        return values

    @cached_property
    def raw_rewards(self) -> Array:
        return _narrowed(self.read_sidecar("raw_reward")[0], np.float32)

    @cached_property
    def probabilities(self) -> Array:
        return self.read_sidecar("action_probability")[0]

    @cached_property
    def noops(self) -> list[int]:
        """The number of no-op frames before each episode's first step."""
        if not self.spec.noop_max:
            return [0] * self.info.episodes
        return self.read_sidecar("episode_noops")[0].tolist()

    @cached_property
    def running_checksums(self) -> list[int] | None:
        """The CRC-32 of the frames up to the end of each episode, or None if an older release wrote the shard."""
        if "running_checksum" not in archive_names(self._sidecar):
            return None
        (sums,) = self.read_sidecar("running_checksum")
        if sums.shape != (self.info.episodes,) or sums.dtype != np.uint32:
            raise damaged(self._sidecar, "its running checksums are not those of its episodes")
        return sums.tolist()

    @cached_property
    def first_blocks(self) -> Array:
        """The index of each episode's first gzip member in the observation file. Member 0 is the `.npy` header."""
        counts = count_blocks(self.episode_rows)
        return 1 + np.cumsum(counts) - counts

    @cached_property
    def offsets(self) -> Array:
        """Where each gzip member starts, and where the last one ends."""
        return self._large("offsets", self._read_offsets)

    def _read_offsets(self) -> Array:
        (sizes,) = self.read_sidecar("block_size")
        if sizes.shape != (1 + count_blocks(self.episode_rows).sum(),) or sizes.dtype.kind != "u":
            raise damaged(self._sidecar, "its block sizes are not those of its episodes")
        offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        with parsing(self.frames_path):
            if (size := self.frames_path.stat().st_size) != offsets[-1]:
                raise ValueError(f"it has {size} bytes, not {offsets[-1]}")
        return offsets.astype(np.uint32) if offsets[-1] < 2**32 else offsets

    def block_file(self, episode: int) -> BlockFile:
        """Returns the file that has this episode's frames, for native code."""
        return self._block_file

    @property
    def _source(self) -> Path | Array:
        return self.frames_path if self._preloaded is None else self._preloaded

    @cached_property
    def _block_file(self) -> BlockFile:
        fingerprints = self._large("fingerprints", lambda: np.zeros(len(self.offsets), np.uint16))
        return BlockFile(self._source, self.offsets, self.first_blocks, self.episode_rows, fingerprints)

    @cached_property
    def final_frames(self) -> Array:
        """The frame after each episode's last step, compressed in blocks and packed into one uint8 array.

        The array begins with int64 offsets, which say where each block starts and the last one ends. The blocks
        follow. Uncompressed, the final frames of a long run would take gigabytes.
        """
        return self._large("final", self._read_final_frames)

    def _read_final_frames(self) -> Array:
        (frames,) = self.read_sidecar("final_frame")
        parts = (frames[first : first + BLOCK_ROWS] for first in range(0, len(frames), BLOCK_ROWS))
        blocks = [compress(part.tobytes(), level=1) for part in parts]
        starts = np.cumsum([8 * (len(blocks) + 1), *map(len, blocks)], dtype=np.int64)
        return np.frombuffer(b"".join([starts.tobytes(), *blocks]), np.uint8)

    def preloaded_bytes(self) -> int:
        """Returns about how much memory `preload` takes: the frames' file, and the tables at their usual size."""
        with parsing(self.frames_path):
            return self.frames_path.stat().st_size + _TABLE_BYTES_PER_ROW * self.info.rows

    def preload(self) -> None:
        """Reads all that sampling needs, so that it never touches the disk again."""
        _ = self.offsets, self.actions, self.rewards, self.final_frames
        with parsing(self.frames_path):
            self._preloaded = np.frombuffer(self.frames_path.read_bytes(), np.uint8)
            if len(self._preloaded) != self.offsets[-1]:
                raise ValueError("its size has changed")
        vars(self).pop("_block_file", None)

    def block_bytes(self, episode: int, index: int) -> int:
        """Returns the size of one of an episode's blocks, once it is inflated."""
        return min(BLOCK_ROWS, self.episode_rows.item(episode) - index * BLOCK_ROWS) * self.spec._frame_bytes

    def read_block(self, episode: int, index: int) -> Buffer:
        """Returns one of an episode's blocks, inflated."""
        return self.inflate(self.first_blocks.item(episode) + index, self.block_bytes(episode, index))

    def inflate(self, member: int, size: int) -> Buffer:
        """Returns the `size` raw bytes of one gzip member of the observation file."""
        try:
            return read_member(self._source, self.offsets, member, size)
        except (OSError, ValueError, CompressionError) as error:
            raise damaged(self.frames_path, error) from error

    def unloaded(self) -> "Shard":
        """Returns another handle on the same shard, which has loaded nothing."""
        return Shard(self.folder, self.manifest, self.info)


@lru_cache(maxsize=4)  # Only a few are cached, since one shard's "ram" array takes 32 MB.
def _recent_array(shard: Shard, name: str) -> Array:
    return shard.read_sidecar(name)[0]


def _narrowed(values: Array, otherwise: type[np.number[Any]]) -> Array:
    """Returns the values as int8 if that loses nothing. A 50M-step run's actions and rewards then take 100 MB."""
    with np.errstate(invalid="ignore"):
        narrow = values.astype(np.int8)
    return narrow if np.array_equal(narrow, values) else values.astype(otherwise)


class StoredEpisode(BlockEpisode):
    """A cheap handle on one episode of a shard."""

    __slots__ = ("actions", "ended", "first_row", "length", "number", "rewards", "shard", "spec", "truncated")

    def __init__(self, shard: Shard, number: int):
        table = shard.table
        self.shard = shard
        self.number = number
        self.spec = shard.spec
        self.first_row = first = table.first_row.item(number)
        self.length = length = table.length.item(number)
        self.ended = True
        self.truncated = table.truncated.item(number)
        self.actions = shard.actions[first : first + length]
        self.rewards = shard.rewards[first : first + length]

    @property
    def span(self) -> slice:
        """This episode's steps in the shard's per-row arrays."""
        return slice(self.first_row, self.first_row + self.length)

    def returns_to_go(self, start: int) -> Array:
        """Returns the sum of the unclipped rewards to the episode's end, for each step from `start` on."""
        rewards = self.shard.raw_rewards[self.span][start:]
        return np.cumsum(rewards[::-1], dtype=np.float64)[::-1].astype(np.float32)

    def per_frame(self, name: str) -> Array | None:
        """Returns this episode's part of the sidecar's "lives" or "ram", as (length + 1, ...), or None if absent."""
        if name not in self.shard.info.checksums:
            return None
        first = self.first_row - (self.number + 1) * (self.spec.stack_size - 1) + self.number
        return _recent_array(self.shard, name)[first : first + self.length + 1]

    def block(self, index: int) -> Buffer:
        return self.shard.read_block(self.number, index)

    def last_frame(self) -> Buffer:
        block, row = divmod(self.number, BLOCK_ROWS)
        size = self.spec._frame_bytes
        packed = self.shard.final_frames
        start, stop = packed[8 * block : 8 * block + 16].view(np.int64).tolist()
        frames = memoryview(inflate(packed[start:stop].data))
        return frames[row * size : (row + 1) * size]
