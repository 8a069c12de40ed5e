"""A line of `metrics.jsonl` and a TensorBoard event per iteration, and the timers that fill them."""

import json
import os
import time
from collections.abc import Iterable
from typing import Any

from batch_rl.dataset._files import atomic_write, write_failed
from batch_rl.dataset._layout import RunFolder

Record = dict[str, Any]


class Stopwatch:
    """Charges every moment of a loop to one of its parts."""

    def __init__(self, parts: Iterable[str]):
        self.seconds = dict.fromkeys(parts, 0.0)
        self._last = time.perf_counter()

    def lap(self, part: str) -> None:
        """Charges the time since the last lap to `part`."""
        now = time.perf_counter()
        self.seconds[part] += now - self._last
        self._last = now


def read_metrics(folder: RunFolder, tail_bytes: int | None = None) -> list[Record]:
    """The whole lines of a run's metrics, or of their tail. A kill can leave the last line cut off."""
    try:
        with folder.metrics.open("rb") as file:
            if tail_bytes:
                file.seek(max(0, file.seek(0, os.SEEK_END) - tail_bytes))
            lines = file.read().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    records = []
    for line in lines:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("iteration"), int):
            records.append(record)
    return records


class MetricsLog:
    def __init__(self, folder: RunFolder, finished_iterations: int):
        """Drops the lines of iterations that the manifest does not list."""
        self._folder = folder
        self._events: Any = None
        self.records = [r for r in read_metrics(folder) if r["iteration"] < finished_iterations]
        with atomic_write(folder, folder.metrics) as file:
            file.writelines(map(_line, self.records))

    def append(self, record: Record) -> None:
        try:
            self._write_event(record)
            with self._folder.metrics.open("ab") as file:
                file.write(_line(record))
        except OSError as error:
            raise write_failed(self._folder.metrics, error) from error
        self.records.append(record)

    def _write_event(self, record: Record) -> None:
        # tensorboardX's SummaryWriter would add a thread and a multiprocessing queue for one event an hour.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import RecordWriter

        now = time.time()
        if self._events is None:
            self._events = RecordWriter(
                str(self._folder.root / f"events.out.tfevents.{now:.0f}.{os.getpid()}")
            )
            self._events.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        numbers = {k: v for k, v in record.items() if isinstance(v, int | float) and k != "iteration"}
        summary = Summary(value=[Summary.Value(tag=name, simple_value=v) for name, v in numbers.items()])
        self._events.write(
            Event(wall_time=now, step=record["iteration"], summary=summary).SerializeToString()
        )
        self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            events, self._events = self._events, None
            try:
                events.close()
            except OSError as error:
                raise write_failed(self._folder.root, error) from error


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"
