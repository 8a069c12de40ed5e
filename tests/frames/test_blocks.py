"""The native inflater against zlib, on whole streams and on damaged ones."""

import contextlib
import gzip
import zlib

import numpy as np
import pytest
from helpers import flip_byte
from hypothesis import given, settings
from hypothesis import strategies as st

from batch_rl.frames.blocks import BlockFile, BlockRead
from batch_rl.storage.compression import compress

pytestmark = pytest.mark.usefixtures("library")

STRATEGIES = (zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE)


def make_bytes(rng, size):
    """Noise, runs, and repeats at every distance. Skewed bytes get the longest codes that there are."""
    data = bytearray(rng.bytes(1))
    while len(data) < size:
        length, distance = int(2 ** rng.uniform(0, 11)), int(len(data) ** rng.random())
        match rng.integers(4):
            case 0:
                data += rng.bytes(length // 4)
            case 1:
                data += rng.geometric(0.4, length).astype(np.uint8).tobytes()
            case _:
                data += (data[-distance:] * (length // distance + 1))[:length]
    return bytes(data[:size])


def pack(rng, data):
    if rng.random() < 0.3:
        return compress(data, int(rng.integers(1, 13)))
    level, memory, strategy = map(int, (rng.integers(10), rng.integers(1, 10), rng.choice(STRATEGIES)))
    packer, cut = zlib.compressobj(level, zlib.DEFLATED, 31, memory, strategy), rng.integers(len(data))
    return (
        packer.compress(data[:cut])
        + packer.flush(zlib.Z_SYNC_FLUSH)
        + packer.compress(data[cut:])
        + packer.flush()
    )


def one_member(source, rows=1, checked=True):
    """A file whose only member is a block of `rows` frames."""
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    source = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else source
    fingerprints = np.zeros(1, np.uint16) if checked else None
    return BlockFile(source, np.array([0, size]), np.array([0]), np.array([rows]), fingerprints)


def read(file, frame_bytes, rows=(0,)):
    """Returns the bytes of those frames, or None if they were refused."""
    out = np.full(len(rows) * frame_bytes + 2, 77, np.uint8)
    unfinished = BlockRead([file], np.array([0]), np.array([rows]), out[1:-1]).run(0, 1)
    assert out[0] == out[-1] == 77
    return None if unfinished else out[1:-1].tobytes()


@settings(max_examples=100)
@given(size=st.integers(1, 100) | st.integers(1, 10_000), rows=st.integers(1, 16), seed=st.integers(0, 10**6))
def test_any_frames_of_any_stream(size, rows, seed):
    rng = np.random.default_rng(seed)
    data = make_bytes(rng, size * rows)
    member, frames = pack(rng, data), np.frombuffer(data, np.uint8).reshape(rows, size)
    assert read(one_member(member, rows), size - 1) is read(one_member(member, rows), size + 1) is None
    for file in (one_member(member, rows), one_member(member, rows, checked=False)):
        for _ in range(4):  # The first read checks the whole member, and the others stop early.
            wanted = rng.integers(rows, size=rng.integers(1, 4))
            assert read(file, size, wanted) == frames[wanted].tobytes()
        assert read(file, size, [0, rows]) is None  # No block holds the second.


@settings(max_examples=60)
@given(seed=st.integers(0, 10**6))
def test_a_damaged_member_is_refused_unless_zlib_finds_it_whole(seed):
    rng = np.random.default_rng(seed)
    data = make_bytes(rng, int(rng.integers(1, 6000)))
    member = pack(rng, data)
    for _ in range(50):
        copy, at = bytearray(member), int(len(member) ** rng.random())
        if rng.random() < 0.5:
            copy[at] ^= 1 << int(rng.integers(8))
        else:
            copy[at : at + int(rng.integers(len(member)))] = rng.bytes(int(rng.integers(40)))
        found = read(one_member(bytes(copy)), len(data))
        assert found in (None, data)
        with contextlib.suppress(OSError, EOFError, zlib.error):
            assert (gzip.decompress(copy) == data and not copy[3]) <= (found == data)


def test_a_file_that_changes_after_it_has_passed_is_refused(tmp_path):
    data, path = make_bytes(np.random.default_rng(0), 5000), tmp_path / "ünï" / "block.gz"
    path.parent.mkdir()
    path.write_bytes(member := compress(data))
    file = one_member(path, rows=10)
    for at in range(10, len(member), 7):
        assert read(file, 500) == data[:500]
        flip_byte(path, at)
        assert read(file, 500) is None
        flip_byte(path, at)
    path.write_bytes(member[:-1])
    assert read(file, 500) is None
    path.unlink()
    assert read(file, 500) is None


@pytest.mark.parametrize("level", [0, 6])
def test_the_crc_is_zlibs_at_every_length(level):
    data = np.random.default_rng(0).bytes(700)
    for size in range(1, 700):
        assert read(one_member(gzip.compress(data[:size], level)), size) == data[:size]
