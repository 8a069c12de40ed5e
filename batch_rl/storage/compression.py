"""Every call into libdeflate: gzip members, and the CRC-32 that guards them."""

import functools
import struct

import deflate

Buffer = bytes | bytearray | memoryview
CompressionError = deflate.DeflateError

_LEVEL = 6
_HEADER_BYTES, _TRAILER_BYTES = 10, 8  # What `compress` puts before and after the deflate stream.


def compress(data: Buffer, level: int | None = None) -> bytes:
    """Returns one gzip member with no time stamp, so that equal data gives equal bytes."""
    return bytes(deflate.gzip_compress(data, level or _LEVEL))


def inflate(member: Buffer, max_bytes: int = 0) -> bytearray:
    """Inflates a gzip member and checks its CRC. Pass `max_bytes` if the member comes from a file."""
    return deflate.gzip_decompress(member, max_bytes)


def inflate_unchecked(member: Buffer, max_bytes: int) -> bytearray:
    """Inflates a member that this process compressed. Skipping its CRC makes sampling faster."""
    return deflate.deflate_decompress(memoryview(member)[_HEADER_BYTES:-_TRAILER_BYTES], max_bytes)


def crc32(data: Buffer, running: int = 0) -> int:
    return deflate.crc32(data, running)


def crc32_of_member(member: Buffer, running: int) -> int:
    """Returns `crc32(inflate(member), running)`, from the CRC and the size at the member's end."""
    own, size = struct.unpack("<II", member[-_TRAILER_BYTES:])
    zeros, of_zeros = _zeros(size)
    # A CRC is linear, but for a term that only the size decides.
    return crc32(zeros, running) ^ of_zeros ^ own


@functools.lru_cache(maxsize=2)
def _zeros(size: int) -> tuple[bytes, int]:
    return bytes(size), crc32(bytes(size))
