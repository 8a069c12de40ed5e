"""One writer per run folder, on any file system, and that writer's live status.

A claim is the file `.lock/<generation>.json`, created exclusively and refreshed by a heartbeat. A successor
never deletes a dead claim to take its place, which two could do at once: it creates the next generation.
A writer that was wrongly given up for dead finds the newer generation before it commits anything.
"""

import contextlib
import errno
import json
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import psutil
from msgspec import Meta, Struct
from msgspec.structs import replace

from batch_rl.console.output import say
from batch_rl.errors import UserError
from batch_rl.storage.files import write_failed
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.records import parse_record, read_json_bytes, to_fields

HEARTBEAT_SECONDS = 2.0
STALE_SECONDS = 90.0  # Longer than NFS caches a file's attributes by default.
_MOST_ERROR_CHARACTERS = 10_000  # A much larger claim would be taken for a damaged one.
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


def _patiently(operation: Callable[[], Result]) -> Result:
    """Runs a file operation, and tries it again if it fails in a way that passes on a network file system."""
    for pause in _PAUSES:
        try:
            return operation()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        time.sleep(pause)
    return operation()


def _list_claims(lock: Path) -> list[Path]:
    """Returns the claims in a lock's folder, oldest first. Unlike `glob`, it raises if it cannot look."""
    try:
        paths = [lock / name for name in _patiently(lambda: os.listdir(lock))]
    except (FileNotFoundError, NotADirectoryError):
        return []
    claims = (path for path in paths if path.suffix == ".json" and path.stem.isdecimal())
    return sorted(claims, key=lambda path: int(path.stem))


def _read_claim(path: Path) -> Claim:
    """Returns a claim with its `heartbeat`."""
    heartbeat = _patiently(path.stat).st_mtime
    try:
        claim = parse_record(_patiently(lambda: read_json_bytes(path, _MOST_BYTES)), Claim)
    except ValueError:
        claim = Claim(unsigned=True)
    return replace(claim, heartbeat=heartbeat)


class Busy(UserError):
    """Another process holds the folder, or may."""


def busy_error(folder: RunFolder, status: Claim) -> Busy:
    if reason := status.unreadable:
        return Busy(
            f"{folder.lock} cannot be read ({reason}), so another process may be writing there. "
            "Run the command again once it can."
        )
    who = f"process {status.pid} on {status.host}" if status.pid else "another process"
    return Busy(f"{folder.root} is being written by {who}. Stop it first, or use another folder.")


def read_status(folder: RunFolder) -> Claim | None:
    """Returns what the latest writer last reported, or None if there has been none.

    A claim that the file system keeps failing to read counts as "running".
    """
    try:
        claims = _list_claims(folder.lock)
    except OSError as error:
        return _unreadable(error, folder.lock)
    return _status_in(claims[-1]) if claims else None


def _status_in(path: Path) -> Claim:
    try:
        claim = _read_claim(path)
        if claim.state == "running" and _patiently(lambda: is_copy(path.parents[1], claim.place)):
            return replace(claim, state="stopped")  # It came with the copy, and holds only the original.
    except FileNotFoundError:
        return Claim(state="stopped")
    except OSError as error:
        return _unreadable(error, path)
    return claim


def _unreadable(error: OSError, path: Path) -> Claim:
    """Returns the status of a claim that cannot be read. If that is for want of permission, its age still counts."""
    heartbeat = time.time()
    if isinstance(error, PermissionError):
        with contextlib.suppress(OSError):
            heartbeat = path.stat().st_mtime
    return Claim(heartbeat=heartbeat, unreadable=error.strerror or str(error))


def is_alive(status: Claim) -> bool:
    """Returns whether the writer of `status` is still running.

    A writer on another machine is judged by its heartbeat. On this machine, its process must also still exist.
    """
    if status.state != "running":
        return False
    patience = HEARTBEAT_SECONDS if status.unsigned else STALE_SECONDS
    beating = time.time() - status.heartbeat < patience
    if status.machine != _machine() or not status.pid:
        return beating
    is_same_process = _start_time(status.pid) == (status.process_start or "")
    # A live process is not enough: a restored backup may bring back an old claim of a notebook that is still open.
    return is_same_process and (beating or _suspended(status.pid))


def place_of(path: Path) -> tuple[str, int]:
    """Returns a folder's resolved path and inode, by which `is_copy` tells the folder from a copy of it."""
    return str(path.resolve()), path.stat().st_ino


def is_copy(path: Path, place: tuple[str, int] | None) -> bool:
    """Returns whether `path` is a different folder from the one for which `place_of` returned `place`.

    Both the path and the inode must differ, since machines may mount one folder at different paths, or number its
    inode differently.
    """
    return place is not None and all(a != b for a, b in zip(place, place_of(path), strict=True))


def was_trained_in_place(folder: RunFolder) -> bool:
    """Returns whether some claim reports an iteration, and names both the path and the inode of this folder."""
    with contextlib.suppress(OSError):
        claims, place = map(_read_claim, _list_claims(folder.lock)), place_of(folder.root)
        return any(claim.place == place and claim.iteration is not None for claim in claims)
    return False


def _suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def _machine() -> str:
    """Returns the host name and the namespace of process ids, since containers may share a host name."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _start_time(pid: int) -> str | None:
    """Returns when a process started, which tells it from a later one with the same id, or None if it has ended."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # Ticks since boot: unlike create_time, they hold still when the clock is set.
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
        return str(process.create_time())
    except (psutil.Error, OSError):
        return None


class RunLock:
    """Holds a run folder for the length of a `with` block, and first removes what a killed writer left staged.

    A `disposable` folder holds only work that can be done again. It is taken over once its writer has missed two
    heartbeats, wherever that writer ran.
    """

    def __init__(self, folder: RunFolder, *, disposable: bool = False):
        self._folder, self._disposable = folder, disposable
        self._status = Claim(
            host=socket.gethostname(),
            machine=_machine(),
            pid=os.getpid(),
            process_start=_start_time(os.getpid()),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            slurm_restarts=os.environ.get("SLURM_RESTART_COUNT"),
        )
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        try:
            _patiently(lambda: self._folder.lock.mkdir(parents=True, exist_ok=True))
            self.report(place=_patiently(lambda: place_of(self._folder.root)))
            claims = _list_claims(self._folder.lock)
            if claims:
                self._outwait(claims[-1])
            self._path = self._folder.lock / f"{int(claims[-1].stem) + 1 if claims else 0}.json"
            self._create()
        except FileExistsError:
            raise busy_error(self._folder, Claim()) from None
        except OSError as error:
            raise write_failed(self._folder.lock, error) from error
        self.check()
        for path in claims:
            with contextlib.suppress(OSError):  # Only the newest claim counts.
                path.unlink()
        self._heart.start()
        shutil.rmtree(self._folder.staging, ignore_errors=True)
        return self

    def _create(self) -> None:
        """Raises FileExistsError if another process was first. A full disk leaves no empty claim to be waited for."""
        file = _patiently(lambda: self._path.open("x"))
        try:
            with file:
                json.dump(to_fields(self._status), file)
        except OSError:
            self._path.unlink(missing_ok=True)
            raise

    def _outwait(self, path: Path) -> None:
        """Returns once the claim's writer is known to be gone, and raises if it is known to be there."""
        first = _status_in(path)
        requeued = (
            self._status.slurm_job is not None
            and first.slurm_job == self._status.slurm_job
            and first.slurm_restarts != self._status.slurm_restarts
        )
        patience = 2 * HEARTBEAT_SECONDS if self._disposable else STALE_SECONDS
        deadline = time.monotonic() + patience  # In case the other machine's clock is ahead.
        waiting = False
        while not requeued and is_alive(status := _status_in(path)) and time.monotonic() < deadline:
            is_here = status.machine == _machine() and not self._disposable
            if is_here or status.unreadable or status.heartbeat != first.heartbeat:
                raise busy_error(self._folder, status)
            if not waiting:
                say(f"Waiting up to {patience:.0f} s to see if another machine writes here.", error=True)
            waiting = True
            time.sleep(HEARTBEAT_SECONDS / 4)

    def check(self) -> None:
        """Raises if another process has taken the folder over."""
        try:
            claims = _list_claims(self._folder.lock)
        except OSError as error:
            raise busy_error(self._folder, _unreadable(error, self._folder.lock)) from error
        if not claims or claims[-1] != self._path:
            raise Busy(f"{self._folder.root} was taken over or deleted by another process. Stopping.")

    def report(self, **fields: Any) -> None:
        """Sets fields of the `Claim` that the next heartbeat writes."""
        self._status = replace(self._status, **fields)

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            self._write()

    def _write(self) -> bool:
        """Rewrites the claim with the current status, and returns whether that succeeded."""
        # A full disk is reported by the commit that it breaks, not by a heartbeat.
        with contextlib.suppress(OSError, UserError):
            self.check()
            temporary = self._path.with_suffix(".new")
            _patiently(lambda: temporary.write_text(json.dumps(to_fields(self._status))))
            _patiently(lambda: temporary.rename(self._path))
            return True
        return False

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._released.set()
        self._heart.join()
        if isinstance(error, Exception):
            text = str(error) if isinstance(error, UserError) else repr(error)
            self.report(state="failed", error=text[:_MOST_ERROR_CHARACTERS])
        else:
            self.report(state="stopped" if error else "finished")
        if not self._write():  # Or the claim would hold the folder for as long as this process lives.
            with contextlib.suppress(OSError):
                self._path.unlink()
