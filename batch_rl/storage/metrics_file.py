"""Reads and writes a run's `metrics.jsonl`, which has a line for each iteration, and its copy for TensorBoard."""

import contextlib
import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

from batch_rl.errors import UserError
from batch_rl.storage.files import atomic_write, command_for, write_failed
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.provenance import MAX_ITERATIONS
from batch_rl.storage.records import PastLimit, check_json_size, parse_json


class Metrics(TypedDict, total=False):
    """An iteration's line of metrics, which docs/runs.md describes.

    It also has whatever the learner and its loss report, under their own names. `metric` reads those.
    """

    iteration: int
    steps: int  # In the whole run.
    train_steps: int
    train_episodes: int
    train_return: float
    epsilon: float
    updates: int
    eval_return: float | None
    eval_return_std: float
    eval_episodes: int
    eval_steps: int
    eval_seconds: float
    eval_steps_per_second: float
    train_steps_per_second: float
    updates_per_second: float
    seconds: float
    seconds_by_part: dict[str, float]  # The line that is written has shares of `seconds` instead.
    share_emulating: float
    share_acting: float
    share_sampling: float
    share_waiting_for_data: float
    share_learning: float
    share_logging: float
    share_evaluating: float


def metric(line: Metrics, name: str) -> float | None:
    return cast(float | None, line.get(name))


def is_run_metric(name: str) -> bool:
    """Whether the run itself reports a metric of this name. All others come from the learner and its loss."""
    return name in Metrics.__annotations__


def learning_metrics(means: Mapping[str, float]) -> Metrics:
    """Prepares the learner's metrics for the log.

    A name that the run itself reports gets the prefix `own_`. NaN and infinity become None, since JSON lacks them.
    """
    finite = {name: value if math.isfinite(value) else None for name, value in means.items()}
    return cast(Metrics, {f"own_{name}" if is_run_metric(name) else name: v for name, v in finite.items()})


def read_metrics(folder: RunFolder, tail_bytes: int | None = None) -> list[Metrics]:
    """Returns the records in a run's `metrics.jsonl`, or in its last `tail_bytes`.

    Lines that are not whole are skipped, since a killed run can leave its last line cut off. A file that is past a
    limit raises UserError.
    """
    try:
        with folder.metrics.open("rb") as file:
            check_json_size(size := file.seek(0, os.SEEK_END))
            file.seek(max(0, size - (tail_bytes or size)))
            text = file.read(size)
        if text.count(b"\n") > MAX_ITERATIONS:
            raise PastLimit(f"it has more than the limit of {MAX_ITERATIONS:,} lines")
        records = [record for line in text.split(b"\n")[:-1] if (record := _parse_line(line))]
    except FileNotFoundError:
        return []
    except PastLimit as reason:
        raise UserError(
            f"{folder.metrics} cannot be read: {reason}. Move it away, and to restore its lines from the checkpoint, "
            f"run: {command_for('repair', folder)}"
        ) from None
    if tail_bytes and size > tail_bytes and not records:  # One line fills the tail.
        return read_metrics(folder)
    return records


def _parse_line(line: bytes) -> Metrics | None:
    try:
        record = parse_json(line)
    except PastLimit:
        raise
    except ValueError:
        return None
    is_whole = isinstance(record, dict) and isinstance(record.get("iteration"), int)
    return cast(Metrics, record) if is_whole else None


def write_metrics(folder: RunFolder, records: Sequence[Metrics]) -> None:
    with atomic_write(folder, folder.metrics) as file:
        file.writelines(map(_line, records))


class MetricsLog:
    def __init__(self, folder: RunFolder, finished_iterations: int, copies: Sequence[Metrics] = ()):
        """Rewrites the file without the lines of unfinished iterations, and restores lost lines from `copies`."""
        self._folder = folder
        self._events: Any = None
        self._lines = {
            line["iteration"]: line
            for line in (*copies, *read_metrics(folder))
            if line["iteration"] < finished_iterations
        }
        write_metrics(folder, self.records)

    @property
    def records(self) -> list[Metrics]:
        return [self._lines[iteration] for iteration in sorted(self._lines)]

    def has(self, iteration: int) -> bool:
        return iteration in self._lines

    def add(self, record: Metrics) -> None:
        fills_a_gap = record["iteration"] < max(self._lines, default=0)
        self._lines[record["iteration"]] = record
        try:
            self._write_event(record)
            if fills_a_gap:
                write_metrics(self._folder, self.records)
            else:
                with self._folder.metrics.open("ab") as file:
                    file.write(_line(record))
        except OSError as error:
            raise write_failed(self._folder.metrics, error) from error

    def _write_event(self, record: Metrics) -> None:
        if self._events is None:
            from tensorboardX import SummaryWriter  # Imported late, as `batch-rl status` only reads.

            # The suffix keeps a run that resumes within the same second from overwriting its events. The queue
            # has no limit, or it would block for ever once a full disk had ended the writer's thread.
            self._events = SummaryWriter(
                str(self._folder.root), max_queue=0, flush_secs=1, filename_suffix=f".{uuid.uuid4().hex[:8]}"
            )
        for name, value in record.items():
            if isinstance(value, int | float) and name != "iteration":
                self._events.add_scalar(name, value, record["iteration"])

    def close(self) -> None:
        if self._events is not None:
            # The events are only a copy, and an error here would hide the one that has stopped the run.
            with contextlib.suppress(OSError):
                self._events.close()


def _line(record: Metrics) -> bytes:
    return json.dumps(record).encode() + b"\n"
