"""Reads a run's `metrics.jsonl`, which has a line of JSON for each iteration."""

import os
from typing import Any

from batch_rl.errors import UserError
from batch_rl.storage.files import command_for
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.limits import MAX_ITERATIONS, MAX_JSON_BYTES, MAX_JSON_DEPTH, TooDeep, parse_json

Record = dict[str, Any]


def read_metrics(folder: RunFolder, tail_bytes: int | None = None) -> list[Record]:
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
            records.append(record)
    if tail_bytes and size > tail_bytes and not records:  # One line fills the tail.
        return read_metrics(folder)
    return records


def _past_limit(folder: RunFolder, problem: str) -> UserError:
    return UserError(
        f"{folder.metrics} {problem}. Move it away, and to restore its lines from the checkpoint, run: "
        f"{command_for('repair', folder)}"
    )
