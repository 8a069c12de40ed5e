"""Writes files durably and without deleting any, and words the errors for those that cannot be read or written."""

import contextlib
import errno
import filecmp
import itertools
import mimetypes
import os
import shlex
import socket
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from batch_rl.console.output import say
from batch_rl.errors import UserError
from batch_rl.storage.compression import CompressionError
from batch_rl.storage.layout import RunFolder, run_of

# Everything that the zip, gzip, JSON and .npy parsers raise on bad bytes.
_PARSE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    TypeError,
    LookupError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    CompressionError,
)
_WRITE_FIXES: dict[int | None, str] = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f)",
    errno.EACCES: "Mend the permissions",
}


class FileError(UserError):
    """A file that is missing or damaged. `verify` and `repair` sort these by their `path` and `missing`."""

    path: Path
    missing: bool
    cause: str  # The first half of the message, which says what is wrong. `fix` is the second.
    fix: str


class WriteError(UserError):
    """A file that could not be written. A caller that discards its work words the `cause` anew."""

    cause: OSError


def damaged(path: Path, reason: object) -> UserError:
    """Returns the error for a file that is missing, damaged or unreadable, with advice on how to mend it."""
    if isinstance(reason, PermissionError):
        return UserError(f"{path} cannot be read: permission denied.")
    run = run_of(path)
    fix = "Restore it from a copy."
    if run:
        playable = "observation_ckpt" in path.name and run.config.exists()  # Imported data has no config.
        rebuild = " or with `batch-rl rebuild`" if playable else ""
        fix = f"Restore it from a copy{rebuild}, or run: {command_for('repair', run)}"
    missing = isinstance(reason, FileNotFoundError)
    cause = f"{path} is missing." if missing else f"{path} is damaged ({reason})."
    error = FileError(f"{cause} {fix}")
    error.path, error.missing, error.cause, error.fix = path, missing, cause, fix
    return error


def command_for(name: str, folder: RunFolder, *flags: str) -> str:
    """Returns the command line `batch-rl NAME FOLDER FLAGS`, quoted so that the user can paste it."""
    return shlex.join(["batch-rl", name, str(folder.root), *flags])


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns any failure to parse `path` into an error that names it."""
    try:
        yield
    except _PARSE_ERRORS as error:
        raise damaged(path, error) from error


@contextlib.contextmanager
def atomic_write(folder: RunFolder, path: Path) -> Iterator[BinaryIO]:
    """Opens a file that appears at `path` whole and on the disk, or not at all."""
    temporary = folder.staging / f"{os.getpid()}.{path.name}"
    try:
        folder.staging.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move_file(temporary, path)
    except OSError as error:
        raise write_failed(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def move_file(source: Path, target: Path) -> None:
    """Renames a file inside its run, and syncs the target's folder so that the rename survives a crash."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, target)
        descriptor = os.open(target.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
        os.close(descriptor)
    except OSError as error:
        raise write_failed(target, error) from error


def set_aside(folder: RunFolder, path: Path) -> Path:
    """Moves a file to `set_aside/N/`, under its path in the run. N counts up until that place is free."""
    places = (folder.set_aside / str(number) / path.relative_to(folder.root) for number in itertools.count(1))
    target = next(place for place in places if not place.exists())
    move_file(path, target)
    return target


def install(folder: RunFolder, new: Path, path: Path) -> Path | None:
    """Moves `new` to `path`. If a different file was there, sets that file aside and returns its new path."""
    if path.exists() and filecmp.cmp(new, path, shallow=False):
        new.unlink()
        return None
    old = set_aside(folder, path) if path.exists() else None
    move_file(new, path)
    return old


def install_and_tell(folder: RunFolder, new: Path, path: Path) -> None:
    if old := install(folder, new, path):
        say(f"Note: A damaged or unfinished file was in the way. It is now {old}")


def check_output(path: Path, suffix: str | None = None) -> None:
    """Raises UserError if `path` is one of a run's own files, or if its name implies another type than `suffix`."""
    if (run := run_of(path.resolve())) and path.exists():
        raise UserError(f"{path} belongs to the run {run.root}, and is never overwritten. Use another name.")
    promised = mimetypes.guess_type(path.name)
    if suffix and promised not in (mimetypes.guess_type(f"x{suffix}"), (None, None), ("text/plain", None)):
        raise UserError(
            f"This file would be {suffix[1:].upper()}, so it cannot be called {path.name}. "
            f"Name it {path.stem}{suffix}."
        )


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds. It is for files outside runs.

    It first removes what a killed process on this machine left of the same file.
    """
    check_output(path)
    prefix = f".partial-{zlib.crc32(os.fsencode(f'{socket.gethostname()}/{path.name}')):08x}-"
    temporary = path.with_name(f"{prefix}{os.getpid()}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for left in path.parent.glob(f"{prefix}*"):
            if (pid := left.stem.removeprefix(prefix)).isdecimal() and not psutil.pid_exists(int(pid)):
                left.unlink(missing_ok=True)
        temporary.touch()
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from error


def write_failed(path: Path, error: OSError) -> WriteError:
    """Returns the error for a file of a run that could not be written."""
    failure = WriteError(
        f"Could not write {path}: {error.strerror or error}. What was saved before it is intact. {write_advice(error)}"
    )
    failure.cause = error
    return failure


def write_advice(error: OSError) -> str:
    fix = _WRITE_FIXES.get(error.errno, "Check that the folder can be written to")
    return f"{fix}, then run the same command again."
