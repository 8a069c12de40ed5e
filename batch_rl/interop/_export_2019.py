"""Writes a dataset as the 2019 tools expect it: one stream of rows, cut into shards of equal length."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.interop._old_files import FIRST_SHARD_MARK
from batch_rl.sampling.views import stored_steps
from batch_rl.storage.compression import compress
from batch_rl.storage.discovery import EXPORT_FILE
from batch_rl.storage.layout import ROW_FIELDS, shard_file_name
from batch_rl.storage.manifest import spec_fields
from batch_rl.storage.npy import npy_bytes
from batch_rl.storage.shard_writer import frames_header
from batch_rl.system.arrays import Array

_CHUNK_ROWS = 512
_NEARLY_FULL = 0.9


class Exported(NamedTuple):
    numbers: range  # Of the shards.
    rows: int  # In the stream.
    capacity: int  # Rows in each shard.


def export_2019(
    data: Dataset,
    folder: Path,
    shard_rows: int,
    d4rl_number: int | None,
    on_progress: Callable[[float], None],
) -> Exported:
    """Writes the shards under Dopamine's file names, or in d4rl-atari's folders, numbered from `d4rl_number`."""
    spec, d4rl_names = data.environment, d4rl_number is not None
    ends = np.cumsum(step_index(data).selection.steps + spec.stack_size - 1)
    total = int(ends[-1])
    # d4rl-atari refuses a shard that is short by any amount, as an imported one is without its cut episodes.
    capacity = shard_rows if d4rl_names and total >= _NEARLY_FULL * shard_rows else min(shard_rows, total)
    shards = -(-total // capacity)
    numbers = range(d4rl_number or 0, (d4rl_number or 0) + shards)
    (folder / EXPORT_FILE).write_text(json.dumps(spec_fields(spec), indent=1) + "\n")
    for index, number in enumerate(numbers):
        directory = folder / (str(number) if d4rl_names else "replay_logs")
        directory.mkdir(exist_ok=True)
        if number and not index:
            (directory / FIRST_SHARD_MARK).touch()
        first = index * capacity
        count = min(capacity, total - first)

        def path(field: str, directory: Path = directory, index: int = index) -> Path:
            return directory / (f"{field}.gz" if d4rl_names else shard_file_name(field, index))

        # The last shard ends in earlier rows, as in 2019: readers would take zeros for data.
        stretches = [
            (first, first + count),
            (first + count - capacity, first) if index else (0, capacity - count),
        ]
        columns: list[list[Array]] = []
        written = 0
        with path("observation").open("wb") as file:
            file.write(compress(frames_header(spec, capacity)))
            for start, stop in stretches:
                for frames, *small in _chunks(data, ends, start, stop):
                    file.write(compress(frames.tobytes()))
                    columns.append(small)
                    written += len(frames)
                    on_progress((index + written / capacity) / shards)
        arrays = dict(zip(ROW_FIELDS[1:], map(np.concatenate, zip(*columns, strict=True)), strict=True))
        arrays["add_count"] = np.array(count, np.int64)
        if not d4rl_names:
            arrays["invalid_range"] = np.arange(count - 1, count + spec.stack_size, dtype=np.int64) % capacity
        for field, values in arrays.items():
            path(field).write_bytes(compress(npy_bytes(values)))
    return Exported(numbers, total, capacity)


def _chunks(data: Dataset, ends: Array, start: int, stop: int) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Yields the frames, actions, rewards and terminals of the stream's rows `start` to `stop`, in chunks."""
    padding = data.environment.stack_size - 1
    while start < stop:
        number = int(np.searchsorted(ends, start, side="right"))
        episode = data.episodes[number]
        stored, steps = stored_steps(episode)
        rows = padding + len(episode)
        actions, rewards = (np.pad(column, (padding, 0)) for column in (episode.actions, episode.rewards))
        terminals = (np.arange(rows) == rows - 1).astype(np.uint8)
        begins = int(ends[number]) - rows
        last = min(rows, stop - begins)
        for low in range(start - begins, last, _CHUNK_ROWS):
            high = min(last, low + _CHUNK_ROWS)
            frames = stored.rows(steps.start + low, high - low)
            frames[: max(0, padding - low)] = 0  # Already so, unless a subset cut off the episode's start.
            yield frames, actions[low:high], rewards[low:high], terminals[low:high]
        start = begins + last
