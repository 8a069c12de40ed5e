"""Reads shards in the 2019 layout, and works out which of their rows are real and in what order."""

import gzip
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from batch_rl.dataset.discovery import subfolders
from batch_rl.dataset.files import damaged, parsing
from batch_rl.dataset.layout import ROW_FIELDS, shard_file_name
from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.dataset.npy import read_npy_header
from batch_rl.dataset.shard import MAX_ROWS
from batch_rl.errors import UserError
from batch_rl.system.arrays import Array

# In a numbered folder of our d4rl-atari export, this file says that the first row starts an episode.
FIRST_SHARD_MARK = ".begins"
_LAST_2019_SHARD = 50
_MAX_RATIO = 1032  # Deflate cannot shrink anything by more.
_CHUNK_BYTES = 2**22

Files = dict[str, Path]  # By field.


def find_old_shards(folder: Path) -> dict[int, Files]:
    """Finds one run's shards, keyed by number. The files may have Dopamine's names, d4rl-atari's or SGI's."""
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
        pattern = rf"(?:{'|'.join(ROW_FIELDS)})_(\d+)\.gz"
        numbers = {int(m[1]) for path in folder.iterdir() if (m := re.fullmatch(pattern, path.name))}
        shards = {k: {field: folder / f"{field}_{k}.gz" for field in fields} for k in sorted(numbers)}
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
    """Yields the frames of an observation file, a few megabytes at a time."""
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
    """The real rows of a 2019 shard, in time order, without any leftovers from earlier shards.

    The 2019 logger stored the first row of most shards at the end of their files. That misplaced row, whose frame
    is `lead_frame`, comes first here. The rows in `spans` follow.
    """

    number: int
    first_row: int  # In the whole run's stream.
    frames_path: Path
    capacity: int  # Rows in the files.
    spans: tuple[range, ...]  # Two of them where a snapshot wraps around the end of its files.
    lead_frame: Array | None
    action: Array
    reward: Array
    terminal: Array
    blank: Array  # Whether the frame is all zero.

    def frames(self, spec: EnvironmentSpec) -> Iterator[Array]:
        if self.lead_frame is not None:
            yield self.lead_frame
        for span in self.spans:
            rows = itertools.chain.from_iterable(frame_chunks(self.frames_path, spec, self.capacity))
            yield from itertools.islice(rows, span.start, span.stop)

    def file_row(self, row: int) -> int:
        return (self.spans[0].start + row - (self.lead_frame is not None)) % self.capacity


def are_snapshots(shards: dict[int, Files]) -> bool:
    """Whether the numbered files are overlapping snapshots of one ring buffer, as in Dopamine's `checkpoints`.

    Otherwise they are a log of every step. A log saves the buffer each time it is full, so only its last shard can
    be partial. A snapshot is taken whenever an iteration ends.
    """
    if not all(files["add_count"].is_file() for files in shards.values()):
        return False
    counts = [int(_read_small(files["add_count"], 0)) for files in shards.values()]
    sizes = [len(_read_small(files["terminal"], 1)) for files in shards.values()]
    if min(sizes) < 1 or min(counts) < 1:
        return False
    partial = [(count % size or size) < size - 1 for count, size in zip(counts, sizes, strict=True)]
    folder = next(iter(shards.values()))["action"].parent
    marked = folder.name == "checkpoints" or any(folder.glob("sentinel_checkpoint_complete*"))
    if not (marked or any(partial[:-1]) or (partial[-1] and counts[-1] > sizes[-1])):
        return False
    if len(set(sizes)) > 1 or counts != sorted(counts):
        raise UserError(
            f"The counts of rows in {folder} are {', '.join(map(str, counts[:6]))}. They fit neither a log of "
            "every step, nor snapshots of one buffer that wrapped. Import the files of one run at a time."
        )
    return True


def scan_snapshot(
    number: int,
    files: Files,
    spec: EnvironmentSpec,
    previous: OldShard | None,
    on_rows: Callable[[float], None],
) -> OldShard:
    """Takes the rows that were added since the `previous` snapshot, as far as the buffer still has them."""
    action, reward, terminal, blank, _ = _scan(number, files, spec, on_rows)
    rows, added = len(action), int(_read_small(files["add_count"], 0))
    seen = previous.first_row + len(previous.action) if previous else 0
    if previous:
        shared = np.arange(max(previous.first_row, added - rows), seen)
        then = (column[shared - previous.first_row] for column in (previous.action, previous.terminal))
        if not all(map(np.array_equal, then, (action[shared % rows], terminal[shared % rows]))):
            raise UserError(
                f"Suffixes {previous.number} and {number} in {files['action'].parent} have the counts of snapshots "
                "of one buffer, but disagree where they overlap. Import the files of one run at a time."
            )
    first = max(seen, added - rows)
    start, stop = first % rows, first % rows + added - first
    spans = range(start, min(stop, rows)), range(max(0, stop - rows))
    columns = (column[np.arange(first, added) % rows] for column in (action, reward, terminal, blank))
    return OldShard(number, first, files["observation"], rows, spans, None, *columns)


def _scan(
    number: int, files: Files, spec: EnvironmentSpec, on_rows: Callable[[float], None]
) -> tuple[Array, Array, Array, Array, Array]:
    """Reads a shard once. Returns its actions, rewards and terminals, which frames are blank, and its last frame."""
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
    return action, reward, terminal != 0, np.concatenate(blanks), last_frame


def scan_shard(
    number: int,
    files: Files,
    spec: EnvironmentSpec,
    previous: OldShard | None,
    on_rows: Callable[[float], None],
    *,
    ours: bool,
) -> OldShard:
    """Takes the real rows of a shard of a log. `ours` says that batch_rl exported it, with no misplaced row."""
    action, reward, terminal, blank, last_frame = _scan(number, files, spec, on_rows)
    rows = len(action)
    previous = previous if previous and previous.number == number - 1 else None
    if files["add_count"].is_file():
        if (added := int(_read_small(files["add_count"], 0))) < 1:
            raise damaged(files["add_count"], f"it counts {added} rows")
        count = added % rows or rows
    else:  # d4rl-atari keeps no counts.
        count = _new_rows(terminal, blank, spec.stack_size - 1) if number == _LAST_2019_SHARD else rows - 1
    # The 2019 logger saved its buffer one row before it was full, so each later shard has that row at its end.
    follows_full = previous is not None and len(previous.spans[0]) == previous.capacity
    leads = number > 0 and count < rows and not follows_full and not ours
    order = np.arange(-1 if leads else 0, count)
    return OldShard(
        number,
        # Full shards need not be of one length: those of our own replay_logs are not.
        previous.first_row + len(previous.action) if previous and follows_full else number * rows - leads,
        files["observation"],
        rows,
        (range(count),),
        last_frame if leads else None,
        action[order],
        reward[order],
        terminal[order],
        blank[order],
    )


def _new_rows(terminal: Array, blank: Array, padding: int) -> int:
    """Counts the real rows of a run's last shard. They stop at the first episode end that no padding follows."""
    for end in (np.flatnonzero(terminal[:-1]) + 1).tolist():
        if not blank[end : min(end + padding, len(blank) - 1)].all():
            return end
    return len(terminal) - 1
