"""Resizes a grey image to the very bytes that OpenCV's INTER_AREA gives on x86, which made the 2019 data.

OpenCV itself rounds differently on arm64, so data made with it there could not be rebuilt elsewhere. It picks one of
three methods by the sizes: enlarging, shrinking by whole factors, or shrinking by area. All three are here.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from batch_rl.system.arrays import Array

Shape = tuple[int, ...]

_LEAST_OVERLAP = 1e-3  # A source pixel that overlaps an output pixel by no more than this is left out of it.
_ONE = 2048  # Enlarging works in fixed point, with 11 bits after the point.


class Taps(NamedTuple):
    """Along one axis, output pixel i is the sum over k of weight[k, i] times source pixel source[k, i]."""

    source: Array  # int32
    weight: Array  # float32


def resize(image: Array, shape: Shape) -> Array:
    """Resizes a uint8 image of (height, width) to `shape`."""
    if by_area(image.shape, shape):
        down, across = map(area_taps, image.shape, shape)
        return np.rint(_weigh(_weigh(image.T, across).T, down)).astype(np.uint8, order="C")
    return _enlarge(image, shape) if _grows(image.shape, shape) else _average_boxes(image, shape)


def by_area(source: Shape, shape: Shape) -> bool:
    """Returns whether these sizes take the usual method, because the image shrinks and not by two whole factors."""
    return not _grows(source, shape) and any(old % new for old, new in zip(source, shape, strict=True))


def _grows(source: Shape, shape: Shape) -> bool:
    return shape[0] > source[0] or shape[1] > source[1]


@functools.cache
def area_taps(old: int, new: int) -> Taps:
    """Returns the weights that shrink one axis from `old` pixels to `new`.

    A source pixel's weight is its overlap with the output pixel, divided by the output pixel's width.
    """
    scale = 1 / (new / old)
    low = np.arange(new) * scale
    source = np.floor(low) + np.arange(math.ceil(scale) + 1)[:, None]
    overlap = np.minimum(source + 1, np.minimum(low + scale, old)) - np.maximum(source, low)
    weight = np.where(overlap > _LEAST_OVERLAP, overlap / np.minimum(scale, old - low), 0)
    used = weight.any(axis=1)
    return Taps(np.minimum(source[used], old - 1).astype(np.int32), weight[used].astype(np.float32))


def _weigh(rows: Array, taps: Taps) -> Array:
    """Sums in float32, in the order of the source. Any other order or precision changes some pixels."""
    products = (rows[source] * weight[:, None] for source, weight in zip(*taps, strict=True))
    return functools.reduce(np.add, products)


def _average_boxes(image: Array, shape: Shape) -> Array:
    boxes = image.reshape(shape[0], -1, shape[1], image.shape[1] // shape[1])
    sums, count = boxes.sum(axis=(1, 3)), image.size // math.prod(shape)
    if boxes.shape[1::2] == (2, 2):
        return ((sums + 2) >> 2).astype(np.uint8)
    return np.rint(sums.astype(np.float32) * (np.float32(1) / np.float32(count))).astype(np.uint8)


def _enlarge(image: Array, shape: Shape) -> Array:
    """Blends two neighbours per axis. The shifts are where OpenCV drops bits."""
    (top, bottom, upper, lower), (left, right, near, far) = map(_neighbours, image.shape, shape)
    rows = (image[:, left] * near + image[:, right] * far) >> 4
    blended = (rows[top] * upper[:, None] >> 16) + (rows[bottom] * lower[:, None] >> 16)
    return ((blended + 2) >> 2).astype(np.uint8, order="C")


@functools.cache
def _neighbours(old: int, new: int) -> tuple[Array, Array, Array, Array]:
    """Returns the two source pixels of each output pixel along one axis, and then their fixed-point weights."""
    outputs, growth = np.arange(new), new / old
    first = np.floor(outputs * (1 / growth)).astype(np.int32)
    share = (outputs + 1 - (first + 1) * growth).astype(np.float32)
    share = np.where((share <= 0) | (first == old - 1), 0, share - np.floor(share))
    weights = np.rint([(1 - share) * _ONE, share * _ONE]).astype(np.int32)
    return first, np.minimum(first + 1, old - 1), weights[0], weights[1]
