"""Tiles and stacks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batch_rl.frames import tiles
from batch_rl.frames.stacks import stack_each, stack_ends
from batch_rl.frames.tiles import Cutter, NoRoom, TiledFrames, Tiling

pytestmark = pytest.mark.usefixtures("each_build")

SHAPES = st.lists(st.integers(1, 30), min_size=0, max_size=3).map(tuple) | st.just((84, 84))


def test_each_distinct_tile_is_kept_once_in_order_of_appearance():
    frames = np.zeros((3, 12, 36), np.uint8)
    frames[0, 0, 12] = frames[1, 0, 24] = 5
    frames[2, 11, 11] = 9
    cutter = Cutter(Tiling.of((12, 36), np.uint8))
    first, second = cutter.cut(frames[:2]), cutter.cut(frames[2:])
    assert first.numbers.tolist() == [[0, 1, 0], [0, 0, 1]] and second.numbers.tolist() == [[2, 0, 0]]
    assert first.new_tiles[:, 0].tolist() == [0, 5] and second.new_tiles[:, -1].tolist() == [9]


@settings(max_examples=40)
@given(shape=SHAPES, dtype=st.sampled_from(["uint8", "float32"]), seed=st.integers(0, 99))
def test_tiles_lose_nothing_while_tables_come_and_go(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    frames = (rng.integers(256, size=(30, *shape)) * (rng.random((30, *shape)) < 0.01)).astype(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TABLE_TILES", 16)
        cutter, cuts = Cutter(Tiling.of(shape, dtype)), []
        for piece in np.split(frames, [1, 12]):
            oldest = cutter.oldest
            cuts.append(cutter.cut(piece))
            assert cuts[-1].numbers.min() >= oldest
    numbers, table = map(np.concatenate, zip(*cuts, strict=True))
    ids = rng.integers(30, size=(7, 5))
    found = np.empty_like(frames[ids])
    TiledFrames(table, numbers, shape, dtype).take(ids, found)
    np.testing.assert_array_equal(found, frames[ids])


def test_noise_is_found_not_to_repeat():
    cutter = Cutter(Tiling.of((12, 12), np.uint8))
    noise = np.random.default_rng(0).integers(256, size=(1024, 12, 12), dtype=np.uint8)
    cutter.cut(noise)
    with pytest.raises(NoRoom, match="do not repeat"):
        cutter.check_repeats()
    cutter.cut(noise)
    cutter.check_repeats()


@settings(max_examples=40)
@given(shape=SHAPES, stack=st.integers(1, 5), dtype=st.sampled_from(["uint8", "int16"]))
def test_stacks_go_last(shape, stack, dtype):
    frames = np.random.default_rng(0).integers(256, size=(3, stack + 1, *shape)).astype(dtype)
    for view in (frames, frames[::-1, :stack], frames[:, ::-1], frames[:0]):
        expected = np.moveaxis(np.stack([view[:, :stack], view[:, -stack:]]), 2, -1)
        np.testing.assert_array_equal(stack_ends(view, stack), expected, strict=True)
    both = np.empty((2, *shape, stack), dtype)
    stack_each(frames[0], both)
    np.testing.assert_array_equal(both, np.concatenate(stack_ends(frames[:1], stack)))
