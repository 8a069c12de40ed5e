"""Arrays as `.npy` and `.npz` bytes, which are read without pickles or trust in their headers."""

import io
import json
import math
import os
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from batch_rl.dataset.compression import crc32
from batch_rl.dataset.files import parsing
from batch_rl.system.arrays import Array

_MAX_MEMBER_BYTES = 16 * 2**30
# numpy reads a header with Python's own parser, which in Python 3.11 can fail if two threads use it at once.
_HEADER_LOCK = threading.Lock()
os.register_at_fork(
    before=_HEADER_LOCK.acquire, after_in_parent=_HEADER_LOCK.release, after_in_child=_HEADER_LOCK.release
)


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
