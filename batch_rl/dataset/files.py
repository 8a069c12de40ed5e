"""Durable writes, and array files that are read without pickles or trust in their headers."""

import contextlib
import io
import json
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from batch_rl.dataset.compression import CompressionError, crc32
from batch_rl.dataset.layout import RunFolder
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


def damaged(path: Path, reason: object) -> UserError:
    rebuild = ", or with `batch-rl rebuild` if batch_rl played it" if "observation_ckpt" in path.name else ""
    fix = f"Restore it from a copy{rebuild}."
    if isinstance(reason, FileNotFoundError):
        return UserError(f"{path} is missing. {fix}")
    if isinstance(reason, PermissionError):
        return UserError(f"{path} cannot be read: permission denied.")
    return UserError(f"{path} is damaged ({reason}). {fix}")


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
        path.parent.mkdir(exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
        _sync_folder(path.parent)
    except OSError as error:
        raise write_failed(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """For a file that is no part of a run: a temporary path, which becomes `path` if the block succeeds."""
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
    """CRC-32 of an array's bytes in C order."""
    return crc32(array.tobytes())


def npy_header(shape: tuple[int, ...], dtype: DTypeLike) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def npy_bytes(array: Array) -> bytes:
    return npy_header(array.shape, array.dtype) + array.tobytes()


def read_npy_header(file: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Reads the shape and type at the start of a `.npy` stream. Raises ValueError unless they are plain."""
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("unknown .npy version")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    if fortran_order or dtype.kind not in "biuf" or any(size < 0 for size in shape):
        raise ValueError("not a plain numeric array")
    return shape, dtype


def parse_npy(data: bytes) -> Array:
    """A read-only view of the array in `data`. Allocates nothing, whatever the header claims."""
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
    """JSON as an array of bytes: how an archive holds what is not an array."""
    return np.frombuffer(json.dumps(value, sort_keys=True).encode(), np.uint8)


def parse_json_array(array: Array) -> Any:
    return json.loads(array.tobytes())
