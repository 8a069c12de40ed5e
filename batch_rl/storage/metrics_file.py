"""Reads a run's `metrics.jsonl`, which has a line of JSON for each iteration."""

import os
from typing import TypedDict, cast

from batch_rl.errors import UserError
from batch_rl.storage.files import command_for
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
