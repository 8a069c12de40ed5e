"""Transitions as they travel to an accelerator: in one array, which takes one copy.

For T transitions it is (rows, T) uint32. Its first six rows hold the bits of float32 numbers: each field of
`Transitions` after `frames`, and then the importance weights. Any others hold the ids of the frames.
"""

from typing import Any

import numpy as np

from batch_rl.frames import native
from batch_rl.sampling.plan import Transitions, discounts, plan_transitions
from batch_rl.system.arrays import Array

_FLOATS = 6


def pack(batches: Transitions, *, has_ids: bool) -> Array:
    """Packs transitions, with weights of 1. It leaves their frames out, unless it `has_ids` in their place."""
    packed = np.empty((_FLOATS + has_ids * batches.frames.shape[1], len(batches.action)), np.uint32)
    floats = packed.view(np.float32)
    floats[0], floats[1], floats[2], floats[3], floats[4], floats[5] = *batches[1:], 1
    if has_ids:
        packed[_FLOATS:] = batches.frames.T
    return packed


def set_importance(packed: Array, importance: Array) -> None:
    packed.view(np.float32)[_FLOATS - 1] = importance


def unpack(packed: Any) -> tuple[Transitions, Any]:
    """Returns the transitions and their importance weights. It works in numpy and in JAX."""
    action, reward, discount, terminal, truncated, importance = packed[:_FLOATS].view(np.float32)
    fields = action.astype(np.int32), reward, discount, terminal > 0, truncated > 0
    return Transitions(packed[_FLOATS:].T, *fields), importance


class Planner:
    """Plans and packs an online run's transitions. One native call does it, as it stands between two ticks.

    A step's number is `tick * emulators + emulator`.

    Args:
        table: (ticks, emulators) of STEP. Its first step has the number `first`.
        ids: (rows, stack_size + 1) uint32: the ids of a step's frames, in the row of its number wrapped around.
    """

    def __init__(self, table: Array, first: int, ids: Array, horizon: int, gamma: float):
        self.table, self.horizon = table, horizon
        self._first, self._ids, self._gamma, stack = first, ids, gamma, ids.shape[1] - 1
        self._rows = _FLOATS + (stack + 1 if horizon == 1 else 2 * stack)
        sizes = len(ids), stack, horizon
        self._struct = native.Struct(table, first, table.shape[1], ids, *sizes, discounts(gamma, horizon))

    def plan(self, numbers: Array) -> Array:
        """Returns the packed transitions that begin at the steps with these `numbers`, which are int64."""
        if library := native.library():
            packed = np.empty((self._rows, len(numbers)), np.uint32)
            library.plan_packed(
                self._struct.address, native.address(numbers), len(numbers), native.address(packed)
            )
            return packed
        width = self.table.shape[1]
        steps = self.table.take(numbers[:, None] - self._first + np.arange(self.horizon) * width)

        def ids(later: Array | int) -> Array:
            return self._ids[(numbers + later * width) % len(self._ids)]

        return pack(plan_transitions(steps, ids, self.horizon, self._gamma), has_ids=True)
