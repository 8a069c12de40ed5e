"""Reads and writes the claim files of a lock, on file systems that fail now and then."""

import errno
import json
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

_MOST_BYTES = 2**20
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # Seconds before each further try.
# NFS gives a stale handle for a file that another machine has replaced, as each heartbeat does.
_PASSING = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN)
_NUMBER = (int, float, type(None))
# The fields that readers compute with.
_TYPES: dict[str, tuple[type, ...]] = {
    "error": (str,),
    "pid": (int,),
    "progress_time": (int, float),
    "steps_per_second": _NUMBER,
    "latest_return": _NUMBER,
    "seconds_left": _NUMBER,
}

Claim = dict[str, Any]
Result = TypeVar("Result")


def patiently(operation: Callable[[], Result]) -> Result:
    """Runs a file operation, and tries it again if it fails in a way that passes on a network file system."""
    for pause in _PAUSES:
        try:
            return operation()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        time.sleep(pause)
    return operation()


def list_claims(lock: Path) -> list[Path]:
    """Returns the claims in a lock's folder, oldest first. Unlike `glob`, it raises if it cannot look."""
    try:
        paths = [lock / name for name in patiently(lambda: os.listdir(lock))]
    except (FileNotFoundError, NotADirectoryError):
        return []
    claims = (path for path in paths if path.suffix == ".json" and path.stem.isdecimal())
    return sorted(claims, key=lambda path: int(path.stem))


def read_claim(path: Path) -> Claim:
    """Returns a claim with its `heartbeat`. It is `unsigned` if it is damaged, or is being created just now."""
    found = patiently(path.stat)
    is_small_file = stat.S_ISREG(found.st_mode) and found.st_size <= _MOST_BYTES
    try:
        claim = {"state": "running", **json.loads(patiently(path.read_bytes) if is_small_file else b"")}
    except (ValueError, TypeError, RecursionError):
        claim = {}
    if not _is_sound(claim):
        claim = {"state": "running", "unsigned": True}
    return {**claim, "heartbeat": found.st_mtime}


def _is_sound(claim: Claim) -> bool:
    return (
        claim.get("state") in ("running", "finished", "stopped", "failed")
        and all(isinstance(claim[name], types) for name, types in _TYPES.items() if name in claim)
        and (claim["state"] != "failed" or "error" in claim)
        and ("machine" not in claim or "pid" in claim)
        and ("pid" not in claim or ("host" in claim and 0 < claim["pid"] < 2**31))
    )


def create_claim(path: Path, claim: Claim) -> None:
    """Raises FileExistsError if another process was first. A full disk leaves no empty claim to be waited for."""
    file = patiently(lambda: path.open("x"))
    try:
        with file:
            json.dump(claim, file)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def replace_claim(path: Path, claim: Claim) -> None:
    temporary = path.with_suffix(".new")
    patiently(lambda: temporary.write_text(json.dumps(claim)))
    patiently(lambda: temporary.rename(path))
