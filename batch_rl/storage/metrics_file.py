"""Reads a run's `metrics.jsonl`, which has a line of JSON for each iteration."""

import os
from typing import TypedDict, cast

from batch_rl.errors import UserError
from batch_rl.storage.files import command_for
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.limits import MAX_ITERATIONS, MAX_JSON_BYTES, MAX_JSON_DEPTH, TooDeep, parse_json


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
    seconds_by_part: dict[
        str, float
    ]  # Only until the line is written, which has each as a share of `seconds`.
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
            size = file.seek(0, os.SEEK_END)
            if size > MAX_JSON_BYTES:
                raise _past_limit(folder, f"is larger than the limit of {MAX_JSON_BYTES >> 20} MB")
            file.seek(max(0, size - (tail_bytes or size)))
            text = file.read(size)
    except FileNotFoundError:
        return []
    if text.count(b"\n") > MAX_ITERATIONS:
        raise _past_limit(folder, f"has more than the limit of {MAX_ITERATIONS:,} lines")
    records = []
    for line in text.split(b"\n")[:-1]:
        try:
            record = parse_json(line)
        except TooDeep:
            raise _past_limit(
                folder, f"has a line nested deeper than the limit of {MAX_JSON_DEPTH} levels"
            ) from None
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("iteration"), int):
            records.append(cast(Metrics, record))
    if tail_bytes and size > tail_bytes and not records:  # One line fills the tail.
        return read_metrics(folder)
    return records


def _past_limit(folder: RunFolder, problem: str) -> UserError:
    return UserError(
        f"{folder.metrics} {problem}. Move it away, and to restore its lines from the checkpoint, run: "
        f"{command_for('repair', folder)}"
    )
