"""A sum tree for prioritised replay, with wide nodes so that numpy walks a whole batch down it at once."""

import numpy as np

from batch_rl.system.arrays import Array

_FAN_OUT = 32


class SumTree:
    def __init__(self, size: int):
        self.size = size
        # From the leaves up to a single row. Entry i of a level is the sum of row i of the level below.
        self._levels: list[Array] = []
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))

    @property
    def leaves(self) -> Array:
        return self._levels[0].reshape(-1)[: self.size]

    def set(self, indices: Array, values: Array | float) -> None:
        self.leaves[indices] = values
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            # Summed afresh, not adjusted: the tree is then a function of its leaves, and resumes exactly.
            indices = indices // _FAN_OUT
            indices = np.unique(indices) if len(indices) > 1024 else indices
            level.reshape(-1)[indices] = below[indices].sum(axis=1)

    def find(self, shares: Array) -> Array:
        """Returns the index of the leaf at each of these fractions, in [0, 1), of the cumulative sum.

        A leaf whose value is zero is never returned.
        """
        rows = np.arange(len(shares))
        indices = np.zeros(len(shares), np.int64)
        rest = shares * self._levels[-1].sum()
        for level in reversed(self._levels):
            children = level[indices]
            ends = children.cumsum(axis=1)
            rest = np.clip(rest, 0, np.nextafter(ends[:, -1], 0))  # Rounding must not step outside the node.
            child = (ends > rest[:, None]).argmax(axis=1)
            rest -= ends[rows, child] - children[rows, child]
            indices = indices * _FAN_OUT + child
        return indices
