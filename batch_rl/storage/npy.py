"""Arrays as `.npy` and `.npz` bytes, which are read without pickles or trust in their headers."""

import functools
import io
import math
import os
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from batch_rl.console.wording import format_bytes
from batch_rl.storage.compression import crc32
from batch_rl.storage.files import parsing
from batch_rl.system.arrays import Array

HEADER_BYTES = 4096  # More than any `.npy` header of ours takes.
# Weights hardly compress. So an archive of them may inflate to this many bytes, plus this many times its size.
_SMALL_BYTES, _MAX_RATIO = 64 * 10**6, 20
# numpy reads a header with Python's own parser, which in Python 3.11 can fail if two threads use it at once.
_HEADER_LOCK = threading.Lock()
os.register_at_fork(
    before=_HEADER_LOCK.acquire, after_in_parent=_HEADER_LOCK.release, after_in_child=_HEADER_LOCK.release
)


def check_inflated(name: str, size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"{name} inflates to {format_bytes(size)}, above its limit of {format_bytes(most)}")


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
    length = file.read(2)
    return _parse_header(length + file.read(int.from_bytes(length, "little")))


@functools.lru_cache(1024)  # Parsing takes a quarter of the time to open a shard, and many headers are alike.
def _parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    with _HEADER_LOCK:
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    if fortran_order or dtype.kind not in "biuf" or any(size < 0 for size in shape):
        raise ValueError("not a plain numeric array")
    return shape, dtype


def write_archive(file: BinaryIO, arrays: Mapping[str, Array], *, compress: bool) -> None:
    """Writes an `.npz` with no time stamps, so that equal arrays give equal bytes."""
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            header, member = npy_header(array.shape, array.dtype), zipfile.ZipInfo(f"{name}.npy")
            member.compress_type, member.file_size = method, len(header) + array.nbytes
            with archive.open(member, "w") as stream:
                stream.write(header)
                # `npy_bytes` would copy the weights twice, which adds a tenth to a run's peak memory.
                stream.write(array.ravel().view(np.uint8).data)


def read_archive(path: Path, most_bytes: Mapping[str, int] | None = None) -> dict[str, Array]:
    """Reads the arrays of an `.npz`: all, or those that `most_bytes` gives a limit for. The zip's CRCs guard them."""
    with parsing(path), zipfile.ZipFile(path) as archive:
        # Checking the claimed sizes is enough, since zipfile returns no more than those.
        if most_bytes is None:
            members = archive.infolist()
            most = _SMALL_BYTES + _MAX_RATIO * path.stat().st_size
            check_inflated("it", sum(member.file_size for member in members), most)
        else:
            members = [archive.getinfo(f"{name}.npy") for name in most_bytes]
            for member, (name, most) in zip(members, most_bytes.items(), strict=True):
                check_inflated(name, member.file_size, most + HEADER_BYTES)
        return {info.filename.removesuffix(".npy"): _read_member(archive, info) for info in members}


def archive_names(path: Path) -> list[str]:
    with parsing(path), zipfile.ZipFile(path) as archive:
        return [member.removesuffix(".npy") for member in archive.namelist()]


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Array:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("unknown compression")
    with archive.open(info) as stream:
        # In pieces, so that memory follows the bytes that are there and not the size that is claimed.
        data = b"".join(iter(lambda: stream.read(2**24), b""))
    shape, dtype = read_npy_header(header := io.BytesIO(data))
    if math.prod(shape) * dtype.itemsize != len(data) - header.tell():
        raise ValueError("its size contradicts its header")
    return np.frombuffer(data, dtype, offset=header.tell()).reshape(shape)
