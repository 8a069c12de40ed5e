"""The native inflater against zlib, on whole streams and on damaged ones."""

import contextlib
import gzip
import zlib

import numpy as np
import pytest
from helpers import flip_byte
from hypothesis import given, settings
from hypothesis import strategies as st

from batch_rl.frames.blocks import BlockFile, BlockReads
from batch_rl.storage.compression import compress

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


def one_member(path, member, in_memory=True):
    contents = np.frombuffer(member, np.uint8) if in_memory else None
    return BlockFile(path, np.array([0, len(member)]), np.zeros(2, np.uint16), contents)


def read(library, file, size, skip, take):
    """Returns the stretch, or None if it was refused."""
    reads, out = BlockReads(library), np.full(take + 2, 77, np.uint8)
    reads.from_file(file, 0, size, (skip, take, 1))
    worked = reads.run(out)
    assert out[0] == out[-1] == 77
    return out[1:-1].tobytes() if worked else None


@settings(max_examples=150)
@given(size=st.integers(1, 400) | st.integers(1, 120_000), seed=st.integers(0, 10**6))
def test_any_stretch_of_any_stream(library, size, seed):
    rng = np.random.default_rng(seed)
    data = make_bytes(rng, size)
    member = pack(rng, data)
    file = one_member("unused", member)
    assert read(library, file, size - 1, 0, 0) is read(library, file, size + 1, 0, 1) is None
    for _ in range(4):  # The first read checks the whole member, and the others stop early.
        start, stop = sorted(rng.integers(size + 1, size=2).tolist())
        assert read(library, file, size, start, stop - start) == data[start:stop]
    reads, out = BlockReads(library), np.zeros(size, np.uint8)
    reads.from_memory(member, (0, size, 0))
    assert reads.run(out) and out.tobytes() == data


@settings(max_examples=60)
@given(seed=st.integers(0, 10**6))
def test_a_damaged_member_is_refused_unless_zlib_finds_it_whole(library, seed):
    rng = np.random.default_rng(seed)
    data = make_bytes(rng, int(rng.integers(1, 6000)))
    member = pack(rng, data)
    for _ in range(50):
        copy, at = bytearray(member), int(len(member) ** rng.random())
        if rng.random() < 0.5:
            copy[at] ^= 1 << int(rng.integers(8))
        else:
            copy[at : at + int(rng.integers(len(member)))] = rng.bytes(int(rng.integers(40)))
        found = read(library, one_member("unused", bytes(copy)), len(data), 0, len(data))
        assert found in (None, data)
        with contextlib.suppress(OSError, EOFError, zlib.error):
            assert (gzip.decompress(copy) == data and not copy[3]) <= (found == data)


def test_a_file_that_changes_after_it_has_passed_is_refused(library, tmp_path):
    data, path = make_bytes(np.random.default_rng(0), 5000), tmp_path / "ünï" / "block.gz"
    path.parent.mkdir()
    path.write_bytes(member := compress(data))
    file = one_member(path, member, in_memory=False)
    for at in range(10, len(member), 7):
        assert read(library, file, 5000, 0, 100) == data[:100]
        flip_byte(path, at)
        assert read(library, file, 5000, 0, 100) is None
        flip_byte(path, at)
    path.write_bytes(member[:-1])
    assert read(library, file, 5000, 0, 100) is None
    path.unlink()
    assert read(library, file, 5000, 0, 100) is None


@pytest.mark.parametrize("level", [0, 6])
def test_the_crc_is_zlibs_at_every_length(library, level):
    data = np.random.default_rng(0).bytes(700)
    for size in range(1, 700):
        assert (
            read(library, one_member("unused", gzip.compress(data[:size], level)), size, 0, size)
            == data[:size]
        )
