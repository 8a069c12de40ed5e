"""Writes runs as the 2019 tools expect them: each as one stream of rows, cut into shards of equal length."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from batch_rl.console.progress import progress, tracked
from batch_rl.console.wording import numbered
from batch_rl.dataset.episode import stored_steps
from batch_rl.dataset.reader import Dataset, narrowed, open_runs, selection_of, step_index
from batch_rl.errors import UserError
from batch_rl.interop._files_2019 import FIRST_SHARD_MARK
from batch_rl.storage.compression import compress
from batch_rl.storage.discovery import EXPORT_FILE, PathLike, full_path
from batch_rl.storage.layout import ROW_FIELDS, shard_file_name
from batch_rl.storage.manifest import Run
from batch_rl.storage.npy import npy_bytes
from batch_rl.storage.records import to_fields
from batch_rl.storage.shard import MAX_ROWS
from batch_rl.storage.shard_writer import frames_header
from batch_rl.storage.staged_folder import staged_folder
from batch_rl.system.arrays import Array

_CHUNK_ROWS = 512
_NEARLY_FULL = 0.9
_D4RL_FOLDERS = {"mixed": 1, "medium": 10, "expert": 50}
_DECISION_TRANSFORMER_ROWS = 100_000


def export_2019(
    runs: Mapping[str, Run], destination: PathLike, subset: str, seed: int, shard_rows: int, *, d4rl: bool
) -> list[str]:
    """Exports a subset of each run to its key's path, in Dopamine's layout or d4rl-atari's. Returns lines to print."""
    if shard_rows > MAX_ROWS:
        raise UserError(f"--shard_rows must be at most {MAX_ROWS:,}.")
    final, smallest = full_path(destination), shard_rows
    lines = []
    with staged_folder(final, [folder.root for folder, _ in runs.values()]) as staging:
        for place, run in tracked(runs.items(), "exporting"):
            data, free = open_runs([run]).subset(subset, seed), 0
            step_index(data).make_frames()
            for first, part in _d4rl_parts(data, subset) if d4rl else [(0, data)]:
                stream = _Stream(part, shard_rows, max(first, free), d4rl)
                stream.write(staging / place)
                free, smallest = stream.numbers.stop, min(smallest, stream.capacity)
                lines.append(f"Wrote {final / place}: {stream.describe()}")
    if not d4rl and smallest < _DECISION_TRANSFORMER_ROWS:
        lines.append(
            f"Note: Decision Transformer cannot read shards of fewer than {_DECISION_TRANSFORMER_ROWS:,} rows."
        )
    return lines


def _d4rl_parts(data: Dataset, subset: str) -> list[tuple[int, Dataset]]:
    """Splits the data into parts, each with the number of the folder in which d4rl-atari will look for it."""
    shards = step_index(data).shards
    rows, rule = selection_of(data), "".join(subset.lower().split()).partition("+")[0]
    if rule in _D4RL_FOLDERS:
        return [(_D4RL_FOLDERS[rule], data)]
    if shards.runs[0][1].agent != "imported":
        stage = rule.startswith(("million:", "shards:"))
        return [(round((rows.stream_row[0] + rows.start[0]) / 1_000_000) if stage else 0, data)]
    # Imported shards have their 2019 numbers. Each unbroken series of them is a stream of its own.
    infos = shards.infos
    left_out = np.cumsum([0, *(b.first_row - a.first_row - a.rows for a, b in itertools.pairwise(infos))])
    series = (rows.take(left_out[rows.shard] == gap) for gap in np.unique(left_out[rows.shard]))
    return [(int(part.shard_index[0]), narrowed(data, part)) for part in series]


class _Stream:
    """A dataset's episodes end to end, each after its padding, cut into shards that are numbered from `first`."""

    def __init__(self, data: Dataset, shard_rows: int, first: int, d4rl: bool):
        self._data, self._shard_rows, self._d4rl = data, shard_rows, d4rl
        self._padding = data.environment.stack_size - 1
        self._ends = np.cumsum(selection_of(data).steps + self._padding)  # The row after each episode.
        self._rows = rows = int(self._ends[-1])
        # d4rl-atari refuses a shard that is short by any amount, as an imported one is without its cut episodes.
        self.capacity = shard_rows if d4rl and rows >= _NEARLY_FULL * shard_rows else min(shard_rows, rows)
        self.numbers = range(first, first + -(-rows // self.capacity))

    def describe(self) -> str:
        size = f"{self._data.num_steps:,} steps with a mean return of {self._data.returns.mean():,.1f}"
        text, wanted = f"{size}, in {numbered('shard', self.numbers)}", self._shard_rows
        if self.capacity < wanted:
            return f"{text}, of only {self._rows:,} rows, which tools that expect {wanted:,} will refuse"
        spare = -self._rows % wanted
        repeats = f". The last {spare:,} rows repeat earlier ones" if spare else ""
        return f"{text}, of {wanted:,} rows{repeats}"

    def write(self, folder: Path) -> None:
        spec, capacity = self._data.environment, self.capacity
        for index, number in enumerate(self.numbers):
            directory = folder / (str(number) if self._d4rl else "replay_logs")
            directory.mkdir(parents=True, exist_ok=True)
            if number and not index:
                (directory / FIRST_SHARD_MARK).touch()
            first = index * capacity
            count = min(capacity, self._rows - first)
            # The last shard ends in earlier rows, as in 2019: readers would take zeros for data.
            stale = (first + count - capacity, first) if index else (0, capacity - count)
            columns, written = [], first
            chunks = itertools.chain(self._chunks(first, first + count), self._chunks(*stale))
            with (directory / self._file_name("observation", number)).open("wb") as file:
                file.write(compress(frames_header(spec, capacity)))
                for frames, *small in chunks:
                    file.write(compress(frames.tobytes()))
                    columns.append(small)
                    written += len(frames)
                    progress(written / (capacity * len(self.numbers)), "exporting")
            arrays = dict(zip(ROW_FIELDS[1:], map(np.concatenate, zip(*columns, strict=True)), strict=True))
            arrays["add_count"] = np.array(count, np.int64)
            if not self._d4rl:
                invalid = np.arange(count - 1, count + spec.stack_size, dtype=np.int64)
                arrays["invalid_range"] = invalid % capacity
            for field, values in arrays.items():
                (directory / self._file_name(field, number)).write_bytes(compress(npy_bytes(values)))
        (folder / EXPORT_FILE).write_text(json.dumps(to_fields(spec), indent=1) + "\n")

    def _file_name(self, field: str, number: int) -> str:
        return f"{field}.gz" if self._d4rl else shard_file_name(field, number)

    def _chunks(self, start: int, stop: int) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Yields the frames, actions, rewards and terminals of the rows `start` to `stop`, in chunks."""
        padding = self._padding
        while start < stop:
            number = int(np.searchsorted(self._ends, start, side="right"))
            episode = self._data.episodes[number]
            stored, steps = stored_steps(episode)
            rows = padding + len(episode)
            actions, rewards = (np.pad(column, (padding, 0)) for column in (episode.actions, episode.rewards))
            terminals = (np.arange(rows) == rows - 1).astype(np.uint8)
            begins = int(self._ends[number]) - rows
            last = min(rows, stop - begins)
            for low in range(start - begins, last, _CHUNK_ROWS):
                high = min(last, low + _CHUNK_ROWS)
                frames = stored.rows(steps.start + low, high - low)
                frames[: max(0, padding - low)] = 0  # A subset may have cut off the episode's start.
                yield frames, actions[low:high], rewards[low:high], terminals[low:high]
            start = begins + last
