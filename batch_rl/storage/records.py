"""Reads and writes JSON, and the typed records in it. A record is a dataclass or a `msgspec.Struct`.

What is past a limit raises ValueError, with a clause that names the limit. `parsing` adds the file's name and the fix.
"""

import contextlib
import dataclasses
import json
import re
import stat
from pathlib import Path
from typing import Any, TypeVar

import msgspec

MAX_JSON_BYTES = 256 * 2**20
_MAX_DEPTH = 32

Record = TypeVar("Record")


class PastLimit(ValueError):
    """JSON that may be well formed, but is too large or too deep to be read."""


def check_json_size(size: int, most: int = MAX_JSON_BYTES) -> None:
    if size > most:
        raise PastLimit(f"it is larger than the limit of {most >> 20} MB")


def read_json_bytes(path: Path, most: int = MAX_JSON_BYTES) -> bytes:
    """Returns the bytes of a JSON file, unless it has more than `most`."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):  # A device or a pipe has no size, and may have no end.
        raise ValueError("it is not a file")
    check_json_size(found.st_size, most)
    return path.read_bytes()


def parse_json(text: str | bytes) -> Any:
    """Parses JSON. What it returns is shallow enough to be copied, compared and printed without a RecursionError."""
    with contextlib.suppress(RecursionError):
        value = json.loads(text)
        level: list[Any] = [[value]]
        for _ in range(_MAX_DEPTH + 1):
            contents = (outer.values() if isinstance(outer, dict) else outer for outer in level)
            level = [item for items in contents for item in items if isinstance(item, (dict, list))]
            if not level:
                return value
    raise PastLimit(f"it is nested deeper than the limit of {_MAX_DEPTH} levels")


def to_fields(record: object) -> Any:
    """Returns a record as the dicts, tuples and plain values that `json.dumps` takes."""
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        record = dataclasses.asdict(record)  # msgspec would drop the defaults of a record that it has read.
    return msgspec.to_builtins(record, enc_hook=lambda number: number.item())  # For numpy's scalars.


def from_fields(fields: object, kind: type[Record]) -> Record:
    """Builds a record from parsed JSON. Raises ValueError, naming the field, if one is missing or out of its type."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        if past := re.fullmatch(r"Expected `int` <= (\d+) - at `\$\.(.+)`", str(error)):
            raise ValueError(f"its {past[2]} is above the limit of {int(past[1]):,}") from None
        raise


def parse_record(text: str | bytes, kind: type[Record]) -> Record:
    return from_fields(parse_json(text), kind)
