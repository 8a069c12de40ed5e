"""Finds and reads the files of shards in the 2019 layout. What their rows mean is left to `_order_2019`."""

import collections
import gzip
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from batch_rl.console.progress import progress
from batch_rl.errors import UserError
from batch_rl.storage.discovery import subfolders
from batch_rl.storage.files import damaged, parsing
from batch_rl.storage.layout import ROW_FIELDS, shard_file_name
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.storage.npy import read_npy_header
from batch_rl.storage.shard import MAX_ROWS
from batch_rl.system.arrays import Array

# In a numbered folder of our d4rl-atari export, this file says that the first row starts an episode.
FIRST_SHARD_MARK = ".begins"
OTHER_DATA = "To make a dataset of other data, pass its episodes to batch_rl.DatasetWriter."
_MAX_RATIO = 1032  # Deflate cannot shrink anything by more.
_CHUNK_BYTES = 2**22

Files = dict[str, Path]  # By field.


def find_shards(folder: Path) -> dict[int, Files]:
    """Finds one run's shards, keyed by number. The files may have Dopamine's names, d4rl-atari's or SGI's."""
    logs = folder / "replay_logs" if (folder / "replay_logs").is_dir() else folder
    fields = (*ROW_FIELDS, "add_count")
    numbers = _numbers_in(logs, r"\$store\$_\w+_ckpt\.(\d+)\.gz")
    shards = {k: {field: logs / shard_file_name(field, k) for field in fields} for k in numbers}
    if not shards:
        shards = {
            int(child.name): {field: child / f"{field}.gz" for field in fields}
            for child in (folder, *subfolders(folder))
            if child.name.isdecimal() and any((child / f"{field}.gz").exists() for field in ROW_FIELDS)
        }
    if not shards:
        numbers = _numbers_in(folder, rf"(?:{'|'.join(ROW_FIELDS)})_(\d+)\.gz")
        shards = {k: {field: folder / f"{field}_{k}.gz" for field in fields} for k in numbers}
    if not shards:
        raise UserError(
            f"{folder} holds no shards in the 2019 layout. Name one run's folder: the one with replay_logs in "
            "it, with d4rl-atari's numbered folders, or with SGI's action_K.gz."
        )
    for number, files in shards.items():
        if missing := [files[field] for field in ROW_FIELDS if not files[field].is_file()]:
            raise UserError(
                f"{missing[0]} is missing. Copy it, or move the other files of shard {number} away."
            )
    return shards


def _numbers_in(folder: Path, pattern: str) -> list[int]:
    return sorted({int(match[1]) for path in folder.iterdir() if (match := re.fullmatch(pattern, path.name))})


def _check_header(path: Path, file: gzip.GzipFile) -> tuple[tuple[int, ...], np.dtype]:
    shape, dtype = read_npy_header(file)
    size = math.prod(shape) * dtype.itemsize
    if (shape and shape[0] > MAX_ROWS) or size > _MAX_RATIO * path.stat().st_size:
        raise UserError(
            f"{path} claims the shape {shape}, which is more than the file can hold or than the limit of "
            f"{MAX_ROWS:,} rows. Restore it from a copy."
        )
    return shape, dtype


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _read_numbers(path: Path) -> Array:
    """Reads a file that has one number in each row, or one number in all. The result has one dimension."""
    with parsing(path), gzip.open(path) as file:
        shape, dtype = _check_header(path, file)
        if _squeezed(shape[1:]):
            raise UserError(
                f"{path} has {dtype} values of shape {shape[1:]} in each row, where Atari data has one number. "
                f"{OTHER_DATA}"
            )
        rows = math.prod(shape)
        # One byte more than there should be, which makes gzip reach the end and check its CRC.
        return np.frombuffer(file.read(rows * dtype.itemsize + 1), dtype).reshape(rows)


def count_frames(path: Path, frame_shape: tuple[int, ...], frame_type: str) -> int:
    """Returns the number of rows in an observation file. Raises UserError if its frames are of another kind."""
    with parsing(path), gzip.open(path) as file:
        shape, dtype = _check_header(path, file)
    if not shape or (_squeezed(shape[1:]), dtype) != (_squeezed(frame_shape), np.dtype(frame_type)):
        raise UserError(
            f"{path} holds {dtype} observations of shape {shape[1:]}, and this import reads {frame_type} frames of "
            f"shape {frame_shape}. {OTHER_DATA}"
        )
    return shape[0]


def frame_chunks(path: Path, spec: EnvironmentSpec, rows: int) -> Iterator[Array]:
    """Yields the frames of an observation file that has passed `count_frames`, a few megabytes at a time."""
    with parsing(path), gzip.open(path) as file:
        _, dtype = _check_header(path, file)
        frame_bytes = math.prod(spec.observation_shape) * dtype.itemsize
        per_chunk = max(1, _CHUNK_BYTES // frame_bytes)
        for first in range(0, rows, per_chunk):
            count = min(per_chunk, rows - first)
            yield np.frombuffer(file.read(count * frame_bytes), dtype).reshape(count, *spec.observation_shape)
        if file.read(1):
            raise ValueError("it is longer than its header says")


@dataclass(frozen=True)
class Scan:
    """What one pass over a shard's files found, with the rows in the files' order.

    The scans of a whole run are held at once, so each keeps only two bytes a row.
    """

    number: int
    files: Files
    count: int | None  # The `add_count`, if there is one.
    terminal: Array
    blank: Array  # Whether each frame is all zero.
    padding: int  # The number of blank rows before an episode.
    begins: bool  # Whether the first rows are such padding.
    first_frame: Array
    last_frames: Array  # The last two.

    @property
    def rows(self) -> int:
        return len(self.terminal)

    @property
    def is_whole(self) -> bool:
        """Whether the shard looks like whole episodes, from its first row to its last."""
        return self.begins and bool(self.terminal[-1])

    @property
    def folder(self) -> Path:
        return self.files["action"].parent

    def column(self, field: str) -> Array:
        return _read_numbers(self.files[field])


def scan_shard(number: int, files: Files, spec: EnvironmentSpec) -> Scan:
    rows = count_frames(files["observation"], spec.observation_shape, spec.observation_dtype)
    action, reward, terminal = (_read_numbers(files[field]) for field in ROW_FIELDS[1:])
    if not 0 < rows == len(action) == len(reward) == len(terminal):
        raise UserError(
            f"Shard {number} in {files['action'].parent} has {rows:,} observations, {len(action):,} actions, "
            f"{len(reward):,} rewards and {len(terminal):,} terminals. A shard needs one of each in every row."
        )
    blanks: list[Array] = []
    last_frames: collections.deque[Array] = collections.deque(maxlen=2)
    for chunk in frame_chunks(files["observation"], spec, rows):
        if not blanks:
            first_frame = chunk[0].copy()  # A view would keep the whole chunk.
        blanks.append(np.logical_not(chunk.reshape(len(chunk), -1).any(axis=1)))
        last_frames.extend(chunk[-2:])
        progress(sum(map(len, blanks)) / rows, f"reading shard {number}")
    blank, padding = np.concatenate(blanks), spec.stack_size - 1
    # A game's own black frames would hardly be just as many as the padding, or all come with action 0.
    is_padding = not blank[padding : padding + 1].all() or not action[:padding].any()
    begins = rows > padding and bool(blank[:padding].all() and not terminal[:padding].any() and is_padding)
    count, last = _read_count(files["add_count"]), np.array(last_frames)
    return Scan(number, files, count, terminal != 0, blank, padding, begins, first_frame, last)


def _read_count(path: Path) -> int | None:
    if not path.is_file():
        return None
    counts = _read_numbers(path)
    if len(counts) != 1 or not 1 <= counts[0] < 2**63:
        raise damaged(path, "it is not one count of at least 1 row")
    return int(counts[0])
