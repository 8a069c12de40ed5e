"""The limits on what a run's files may hold, so that a damaged or hostile one is refused before it costs much.

Each check raises ValueError with a clause that names the limit. `parsing` adds the file's name and the fix.
docs/format.md lists them.
"""

import json
from pathlib import Path
from typing import Any

from batch_rl.console.wording import format_bytes

MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_DEPTH = 32
MAX_ITERATIONS = 1_000_000
MAX_SHARD_ROWS = 10**9
MAX_RUN_ROWS = 10**11
MAX_STACK = 10_000
MAX_FRAME_BYTES = 64 * 2**20


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def parse_json(text: str | bytes) -> Any:
    """Parses JSON. What it returns is shallow enough to be copied, compared and printed without a RecursionError."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    level: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        level = [
            item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, dict | list)
        ]
        if not level:
            return value
    raise TooDeep


def read_json_bytes(path: Path) -> bytes:
    """Returns the bytes of a JSON file, unless it is too large."""
    if not path.is_file() and path.exists():  # A device or a pipe has no size, and may have no end.
        raise ValueError("it is not a file")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_JSON_BYTES >> 20} MB")
    return path.read_bytes()


def check_count(name: str, value: object, most: int, least: int = 0) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"its {name} is not a whole number of at least {least}")
    if value > most:
        raise ValueError(f"its {name} is {value:,}, above the limit of {most:,}")


def check_inflated(name: str, size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"{name} inflates to {format_bytes(size)}, above its limit of {format_bytes(most)}")
