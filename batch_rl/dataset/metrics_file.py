"""Reads a run's `metrics.jsonl`, which has a line of JSON for each iteration."""

import json
import os
from typing import Any

from batch_rl.dataset.layout import RunFolder

Record = dict[str, Any]


def read_metrics(folder: RunFolder, tail_bytes: int | None = None) -> list[Record]:
    """Returns the records in a run's `metrics.jsonl`, or in its last `tail_bytes`.

    Lines that are not whole are skipped, since a killed run can leave its last line cut off.
    """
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
