"""Logs each iteration's metrics as a line of `metrics.jsonl`, and as TensorBoard events."""

import contextlib
import json
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, cast

from batch_rl.storage.files import atomic_write, write_failed
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.metrics_file import Metrics, read_metrics


def is_run_metric(name: str) -> bool:
    """Whether the run itself reports a metric of this name. All others come from the learner and its loss."""
    return name in Metrics.__annotations__


def learning_metrics(means: Mapping[str, float]) -> Metrics:
    """Prepares the learner's metrics for the log.

    A name that the run itself reports gets the prefix `own_`. NaN and infinity become None, since JSON lacks them.
    """
    finite = {name: value if math.isfinite(value) else None for name, value in means.items()}
    return cast(Metrics, {f"own_{name}" if is_run_metric(name) else name: v for name, v in finite.items()})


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
