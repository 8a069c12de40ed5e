"""Reads shards in the 2019 layout, and works out which of their rows are real and in what order."""

import gzip
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from batch_rl.dataset.discovery import subfolders
from batch_rl.dataset.files import parsing, read_npy_header
from batch_rl.dataset.layout import ROW_FIELDS, shard_file_name
from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.errors import UserError
from batch_rl.system.arrays import Array

MAX_ROWS = 20_000_000
_LAST_2019_SHARD = 50
_MAX_RATIO = 1032  # Deflate cannot shrink anything by more.
_CHUNK_BYTES = 2**22

Files = dict[str, Path]  # By field.


def find_old_shards(folder: Path) -> dict[int, Files]:
    """The shards of one run by number, under Dopamine's file names or d4rl-atari's."""
    logs = folder / "replay_logs" if (folder / "replay_logs").is_dir() else folder
    fields = (*ROW_FIELDS, "add_count")
    numbers = {
        int(m[1])
        for path in logs.iterdir()
        if (m := re.fullmatch(r"\$store\$_\w+_ckpt\.(\d+)\.gz", path.name))
    }
    shards = {k: {field: logs / shard_file_name(field, k) for field in fields} for k in sorted(numbers)}
    if not shards:
        shards = {
            int(child.name): {field: child / f"{field}.gz" for field in fields}
            for child in (folder, *subfolders(folder))
            if child.name.isdecimal() and any((child / f"{field}.gz").exists() for field in ROW_FIELDS)
        }
    if not shards:
        raise UserError(
            f"{folder} holds no shards in the 2019 layout. Name one run's folder: the one with replay_logs in "
            "it, or with d4rl-atari's numbered folders."
        )
    for number, files in shards.items():
        if missing := [files[field] for field in ROW_FIELDS if not files[field].is_file()]:
            raise UserError(
                f"{missing[0]} is missing. Copy it, or move the other files of shard {number} away."
            )
    return shards


def _check_header(path: Path, file: gzip.GzipFile) -> tuple[tuple[int, ...], np.dtype]:
    shape, dtype = read_npy_header(file)
    size = math.prod(shape) * dtype.itemsize
    if (shape and shape[0] > MAX_ROWS) or size > _MAX_RATIO * path.stat().st_size:
        raise UserError(
            f"{path} claims the shape {shape}, which is more than the file can hold or than the limit of "
            f"{MAX_ROWS:,} rows. Restore it from a copy."
        )
    return shape, dtype


def _read_small(path: Path, dimensions: int) -> Array:
    with parsing(path), gzip.open(path) as file:
        shape, dtype = _check_header(path, file)
        if len(shape) != dimensions:
            raise ValueError(f"it has the shape {shape}")
        # One byte more than there should be, which makes gzip reach the end and check its CRC.
        return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize + 1), dtype).reshape(shape)


def frame_chunks(path: Path, spec: EnvironmentSpec, rows: int) -> Iterator[Array]:
    """An observation file, a few megabytes at a time."""
    with parsing(path), gzip.open(path) as file:
        shape, dtype = _check_header(path, file)
        expected = (rows, *spec.observation_shape)
        if (shape, dtype) != (expected, np.dtype(spec.observation_dtype)):
            raise ValueError(f"it holds {dtype}{list(shape)}, not {spec.observation_dtype}{list(expected)}")
        frame_bytes = math.prod(shape[1:]) * dtype.itemsize
        per_chunk = max(1, _CHUNK_BYTES // frame_bytes)
        for first in range(0, rows, per_chunk):
            count = min(per_chunk, rows - first)
            yield np.frombuffer(file.read(count * frame_bytes), dtype).reshape(count, *shape[1:])
        if file.read(1):
            raise ValueError("it is longer than its header says")


@dataclass(frozen=True)
class OldShard:
    """A shard's real rows in time order: the misplaced last row if it leads, then the first `count`."""

    number: int
    first_row: int  # In the whole run's stream.
    frames_path: Path
    capacity: int  # Rows in the files.
    count: int
    lead_frame: Array | None
    action: Array
    reward: Array
    terminal: Array
    blank: Array  # Whether the frame is all zero.

    def frames(self, spec: EnvironmentSpec) -> Iterator[Array]:
        if self.lead_frame is not None:
            yield self.lead_frame
        left = self.count
        for chunk in frame_chunks(self.frames_path, spec, self.capacity):
            yield from chunk[:left]
            left -= len(chunk)
            if left <= 0:
                return


def scan_shard(
    number: int,
    files: Files,
    spec: EnvironmentSpec,
    previous: OldShard | None,
    on_rows: Callable[[float], None],
) -> OldShard:
    """Reads a shard once, to check it and to find its last frame. `previous` is shard `number - 1`, if any."""
    action, reward, terminal = (_read_small(files[field], 1) for field in ROW_FIELDS[1:])
    rows = len(action)
    if not 0 < rows == len(reward) == len(terminal):
        raise UserError(
            f"The files of shard {number} in {files['action'].parent} differ in length or are empty."
        )
    blanks, done = [], 0
    for chunk in frame_chunks(files["observation"], spec, rows):
        blanks.append(~chunk.reshape(len(chunk), -1).any(axis=1))
        last_frame = chunk[-1]
        done += len(chunk)
        on_rows(done / rows)
    blank = np.concatenate(blanks)

    if files["add_count"].is_file():
        added = int(_read_small(files["add_count"], 0))
        count = added if added <= rows else added % rows or rows
        if added < 1 or (added > rows and count < rows - 1):
            raise UserError(
                f"{files['add_count']} says that {added:,} rows were added to a buffer of {rows:,}. That is a "
                "checkpoint of a buffer that wrapped, not a log of every step, and cannot be imported."
            )
    else:  # d4rl-atari keeps no counts.
        count = _new_rows(terminal, blank, spec.stack_size - 1) if number == _LAST_2019_SHARD else rows - 1
    # The 2019 logger saved its buffer one row before it was full, so each later shard has that row at its end.
    follows_full = previous is not None and previous.count == previous.capacity
    leads = number > 0 and count < rows and not follows_full
    order = np.arange(-1 if leads else 0, count)
    return OldShard(
        number,
        # Full shards need not be of one length: those of our own replay_logs are not.
        previous.first_row + len(previous.action) if previous and follows_full else number * rows - leads,
        files["observation"],
        rows,
        count,
        last_frame if leads else None,
        action[order],
        reward[order],
        terminal[order] != 0,
        blank[order],
    )


def _new_rows(terminal: Array, blank: Array, padding: int) -> int:
    """Where a run's last shard turns into leftovers: after an episode that no padding follows."""
    for end in (np.flatnonzero(terminal[:-1]) + 1).tolist():
        if not blank[end : min(end + padding, len(blank) - 1)].all():
            return end
    return len(terminal) - 1
