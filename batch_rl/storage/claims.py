"""Reads and writes the claim files of a lock, on file systems that fail now and then."""

import errno
import json
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct, structs

from batch_rl.storage.records import parse_record, to_fields

_MOST_BYTES = 2**20
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # Seconds before each further try.
# NFS gives a stale handle for a file that another machine has replaced, as each heartbeat does.
_PASSING = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN)

Result = TypeVar("Result")


class Claim(Struct, frozen=True, kw_only=True):
    """What the writer of a run folder last said about itself."""

    # "stopped" is by a signal. A writer that was killed stays "running", so ask `is_alive`.
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    error: str | None = None  # Why it failed.

    host: str | None = None
    machine: str | None = None  # The host, and the namespace of its process ids.
    pid: Annotated[int, Meta(gt=0, lt=2**31)] | None = None
    process_start: str | None = None
    slurm_job: str | None = None
    slurm_restarts: str | None = None
    place: tuple[str, int] | None = None  # The folder's path and inode, which tell it from a copy.

    # Only a training run reports these.
    phase: str | None = None  # "training" or "evaluating".
    iteration: int | None = None
    steps_in_iteration: int = 0
    steps_per_second: float | None = None
    latest_return: float | None = None
    seconds_left: float | None = None
    progress_time: float = 0.0  # The Unix time of its latest step.

    # The reader fills these in.
    heartbeat: float = 0.0  # The Unix time at which the file was written.
    unsigned: bool = False  # The file is damaged, or is being created just now.
    unreadable: str | None = None  # Why the file system fails to read it.

    def __post_init__(self) -> None:
        if (self.state == "failed" and self.error is None) or (self.machine and not (self.pid and self.host)):
            raise ValueError("the claim is incomplete")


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
    """Returns a claim with its `heartbeat`."""
    found = patiently(path.stat)
    is_small_file = stat.S_ISREG(found.st_mode) and found.st_size <= _MOST_BYTES
    try:
        claim = parse_record(patiently(path.read_bytes) if is_small_file else b"", Claim)
    except ValueError:
        claim = Claim(state="running", unsigned=True)
    return structs.replace(claim, heartbeat=found.st_mtime)


def create_claim(path: Path, claim: Claim) -> None:
    """Raises FileExistsError if another process was first. A full disk leaves no empty claim to be waited for."""
    file = patiently(lambda: path.open("x"))
    try:
        with file:
            json.dump(to_fields(claim), file)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def replace_claim(path: Path, claim: Claim) -> None:
    temporary = path.with_suffix(".new")
    patiently(lambda: temporary.write_text(json.dumps(to_fields(claim))))
    patiently(lambda: temporary.rename(path))
