"""Sends small arrays to a GPU, and takes results back, through pinned memory: host memory that a GPU copies itself.

JAX hands an ordinary numpy array to another thread to copy, and a result to one more. Waking those takes longer than
the network does. With pinned memory the copies are steps of the compiled call.
"""

import collections
import ctypes
import os
import threading
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from batch_rl.system.arrays import Array


def to_device(values: Any) -> Any:
    """Inside a compiled call, brings an argument from a `Slot` to the device."""
    return jax.device_put(values, jax.memory.Space.Device)


def to_host(values: jax.Array) -> jax.Array:
    """Inside a compiled call, puts a result in pinned memory, where numpy can read it at once."""
    return jax.device_put(values, jax.memory.Space.Host)


def read(result: Any) -> Array:
    """Returns a result of `to_host`. It waits without sleeping, since waking up can take longer than the call."""
    while not result.is_ready():
        os.sched_yield()
    return np.asarray(result)


@dataclass
class Slot:
    """An array in pinned memory. It is overwritten through `view`, so no call may return or donate it."""

    array: jax.Array
    view: Array
    reader: jax.Array | None = None  # Its owner sets this to a result of the call that it passed `array` to.


class Outbox(threading.local):
    """Hands out slots in turn, `depth` of each shape. Each thread has its own."""

    def __init__(self, depth: int):
        self._slots: dict[object, collections.deque[Slot]] = collections.defaultdict(collections.deque)
        self._depth = depth

    def put(self, values: Array) -> Slot:
        """Copies the values into a slot, once the call that last read that slot has ended."""
        slots = self._slots[values.shape, values.dtype]
        slot = slots.popleft() if len(slots) == self._depth else _new_slot(values)
        slots.append(slot)
        if slot.reader is not None:
            slot.reader.block_until_ready()
        slot.view[...] = values
        return slot


def _new_slot(like: Array) -> Slot:
    pinned = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    array = jax.device_put(np.zeros(like.shape, like.dtype), pinned).block_until_ready()
    memory = (ctypes.c_char * array.nbytes).from_address(array.unsafe_buffer_pointer())
    return Slot(array, np.frombuffer(memory, array.dtype).reshape(array.shape))
