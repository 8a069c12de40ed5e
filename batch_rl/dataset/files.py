"""Durable writes, and array files that are read without pickles or trust in their headers."""

import contextlib
import io
import json
import math
import mimetypes
import os
import shlex
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from batch_rl.dataset.compression import CompressionError, crc32
from batch_rl.dataset.layout import RunFolder, run_of
from batch_rl.errors import UserError
from batch_rl.system.arrays import Array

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
_MAX_MEMBER_BYTES = 16 * 2**30
# numpy reads a header with Python's own parser, which in Python 3.11 can fail if two threads use it at once.
_HEADER_LOCK = threading.Lock()
os.register_at_fork(
    before=_HEADER_LOCK.acquire, after_in_parent=_HEADER_LOCK.release, after_in_child=_HEADER_LOCK.release
)


class FileError(UserError):
    """A file that is missing or damaged. `verify` and `repair` sort these by their `path` and `missing`."""

    path: Path
    missing: bool
    cause: str  # The first half of the message, which says what is wrong. `fix` is the second.
    fix: str


def damaged(path: Path, reason: object) -> UserError:
    """Returns the error for a file that is missing, damaged or unreadable, with advice on how to mend it."""
    if isinstance(reason, PermissionError):
        return UserError(f"{path} cannot be read: permission denied.")
    run = run_of(path)
    fix = "Restore it from a copy."
    if run:
        playable = "observation_ckpt" in path.name and run.config.exists()  # Imported data has no config.
        rebuild = " or with `batch-rl rebuild`" * playable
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
        _sync_folder(target.parent)
    except OSError as error:
        raise write_failed(target, error) from error


def check_output(path: Path, suffix: str | None = None) -> None:
    """Raises UserError if `path` is one of a run's own files, or if its name implies another type than `suffix`."""
    if (run := run_of(path.resolve())) and path.exists():
        raise UserError(
            f"{path} belongs to the run {run.root}, and is never overwritten. Choose another name."
        )
    promised = mimetypes.guess_type(path.name)
    if suffix and promised not in (mimetypes.guess_type(f"x{suffix}"), (None, None), ("text/plain", None)):
        raise UserError(
            f"This file would be {suffix[1:].upper()}, so it cannot be called {path.name}. "
            f"Name it {path.stem}{suffix}."
        )


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds. It is for files outside runs."""
    check_output(path)
    temporary = path.with_name(f".{os.getpid()}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from error


def write_failed(path: Path, error: OSError) -> UserError:
    return UserError(
        f"Could not write {path}: {error.strerror or error}. Finished iterations are intact: "
        "free some space or mend the permissions, then run the same command again."
    )


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(array: Array) -> int:
    """Returns the CRC-32 of an array's bytes in C order."""
    return crc32(array.tobytes())


def npy_header(shape: tuple[int, ...], dtype: DTypeLike) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def npy_bytes(array: Array) -> bytes:
    return npy_header(array.shape, array.dtype) + array.tobytes()


def read_npy_header(file: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Reads the shape and type at the start of a `.npy` stream. Raises ValueError unless it is numbers in C order."""
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("unknown .npy version")
    with _HEADER_LOCK:
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    if fortran_order or dtype.kind not in "biuf" or any(size < 0 for size in shape):
        raise ValueError("not a plain numeric array")
    return shape, dtype


def parse_npy(data: bytes) -> Array:
    """Returns a read-only view of the `.npy` array in `data`. It allocates nothing, whatever the header claims."""
    stream = io.BytesIO(data)
    shape, dtype = read_npy_header(stream)
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError("its size contradicts its header")
    return np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape)


def write_archive(file: BinaryIO, arrays: Mapping[str, Array], *, compress: bool) -> None:
    """Writes an `.npz` with no time stamps, so that equal arrays give equal bytes."""
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), npy_bytes(array), method)


def read_archive(path: Path, names: tuple[str, ...] | None = None) -> dict[str, Array]:
    """Reads the named arrays of an `.npz`, or all. The zip format's own CRCs guard their bytes."""
    with parsing(path), zipfile.ZipFile(path) as archive:
        members = archive.namelist() if names is None else [f"{name}.npy" for name in names]
        return {member.removesuffix(".npy"): parse_npy(_read_member(archive, member)) for member in members}


def _read_member(archive: zipfile.ZipFile, member: str) -> bytes:
    info = archive.getinfo(member)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("unknown compression")
    if info.file_size > _MAX_MEMBER_BYTES:
        raise ValueError(f"{member} claims {info.file_size} bytes")
    with archive.open(info) as stream:
        # In pieces, so that memory follows the bytes that are there and not the size that is claimed.
        return b"".join(iter(lambda: stream.read(2**24), b""))


def json_array(value: object) -> Array:
    """Encodes `value` as JSON in a uint8 array, so that an `.npz` can hold it without a pickle."""
    return np.frombuffer(json.dumps(value, sort_keys=True).encode(), np.uint8)


def parse_json_array(array: Array) -> Any:
    return json.loads(array.tobytes())
