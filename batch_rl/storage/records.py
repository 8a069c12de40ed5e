"""Turns typed records into JSON and back. A record is a dataclass or a `msgspec.Struct`."""

import dataclasses
from typing import Any, TypeVar

import msgspec

from batch_rl.storage.limits import parse_json

Record = TypeVar("Record")


def to_fields(record: object) -> Any:
    """Returns a record as the dicts, tuples and plain values that `json.dumps` takes."""
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        record = dataclasses.asdict(
            record
        )  # msgspec would leave out the defaults of a record that it has read.
    return msgspec.to_builtins(record, enc_hook=lambda number: number.item())  # For numpy's scalars.


def from_fields(fields: object, kind: type[Record]) -> Record:
    """Builds a record from parsed JSON. Raises ValueError, naming the field, if one is missing or of a wrong type."""
    return msgspec.convert(fields, kind, strict=False)


def parse_record(text: str | bytes, kind: type[Record]) -> Record:
    return from_fields(parse_json(text), kind)
