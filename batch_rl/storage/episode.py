"""Episodes as chains of compressed blocks: the unit that is logged, stored and sampled."""

import abc
import array
from typing import TypeVar

import numpy as np

from batch_rl.frames.blocks import BLOCK_ROWS
from batch_rl.storage.compression import Buffer, compress, inflate, inflate_unchecked
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array

RAM_BYTES = 128

# All that a batch needs to know about a step. It is `struct Step` in frames/csrc/steps.cc.
STEP = np.dtype([("action", np.int32), ("reward", np.float32), ("ending", np.int8)])
GOES_ON, TERMINAL, TRUNCATED = range(3)  # The values of "ending": whether a return ends there, and why.

_Count = TypeVar("_Count", int, Array)


def count_blocks(rows: _Count) -> _Count:
    """Returns how many blocks hold `rows` rows."""
    return -(-rows // BLOCK_ROWS)


def clipped(spec: EnvironmentSpec, raw_reward: float) -> float:
    """Returns the reward that an agent learns from."""
    return max(-1.0, min(1.0, raw_reward)) if raw_reward and spec.clip_rewards else raw_reward


class BlockEpisode(abc.ABC):
    """An episode whose frames can be read a few at a time.

    Its rows are `stack_size - 1` blank frames, a frame per step, and the frame after the last step.
    So the state of step t is rows t to t + stack_size - 1.
    """

    __slots__ = ()

    spec: EnvironmentSpec
    length: int  # Steps.
    ended: bool

    @abc.abstractmethod
    def block(self, index: int) -> Buffer:
        """Returns the uncompressed bytes of a block. It has BLOCK_ROWS rows, or fewer if it is the last."""

    @abc.abstractmethod
    def last_frame(self) -> Buffer:
        """Returns the final frame of an ended episode, which no block holds."""

    def rows(self, row: int, count: int) -> Array:
        """Returns `count` frames from `row` on."""
        frames = np.empty((count, *self.spec.observation_shape), self.spec.observation_dtype)
        self._copy(row, frames)
        return frames

    def take(self, rows: list[int], out: Array) -> None:
        """Fills the contiguous array `out` with the frames in these rows, which may repeat."""
        first, stop, half = min(rows), max(rows) + 1, len(rows) // 2
        if stop - first > len(rows) + BLOCK_ROWS:  # They are far apart, so blocks between can be skipped.
            self.take(rows[:half], out[:half])
            self.take(rows[half:], out[half:])
        elif rows == list(range(first, stop)):
            self._copy(first, out)
        else:
            out[:] = self.rows(first, stop - first).take([row - first for row in rows], axis=0)

    def _copy(self, row: int, frames: Array) -> None:
        size, out = self.spec._frame_bytes, frames.data.cast("B")
        if self.ended and row + len(frames) == self.length + self.spec.stack_size:
            out[-size:] = self.last_frame()
            out = out[:-size]
        index, skip = divmod(row, BLOCK_ROWS)
        while out:
            part = memoryview(self.block(index))[skip * size : skip * size + len(out)]
            out[: len(part)] = part
            index, skip, out = index + 1, 0, out[len(part) :]


class EpisodeLog(BlockEpisode):
    """An episode in memory, compressed as it is played. Other threads may read steps already added."""

    def __init__(
        self, spec: EnvironmentSpec, first_frame: Array | None, start: bytes = b"", emulator: int = 0
    ):
        """Only a subclass whose frames are compressed elsewhere has no `first_frame`."""
        self.spec = spec
        self.start = start  # The emulator's state before the reset, or the reset seed.
        self.emulator = emulator
        self.length = 0
        self.ended = self.truncated = False
        self.actions = array.array("i")
        self.rewards = array.array("f")
        self.raw_rewards = array.array("f")
        self.probabilities = array.array("f")
        self.stuck_frames = array.array("B")
        self.raw_return = 0.0
        self.noops = 0  # Frames of no action before the first step.
        # Whoever logs the episode may fill these, with an entry for each frame: the first, and then one a step.
        self.lives = array.array("h")
        self.ram = bytearray()
        # Finished blocks are gzip members (bytes). The last may be a bytearray that is still filling.
        self.blocks: list[bytes | bytearray] = []
        self.compressed_rows = 0  # Rows in the finished blocks.
        self._filled = 0  # Rows in that bytearray.
        self._final = b""
        if first_frame is not None:
            for _ in range(spec.stack_size - 1):
                self._add_row(bytes(spec._frame_bytes))
            self._add_row(first_frame.tobytes())

    def add_step(
        self,
        action: int,
        raw_reward: float,
        next_frame: Array,
        *,
        ended: bool = False,
        truncated: bool = False,
        probability: float = float("nan"),
        stuck_frames: int = 0,
    ) -> None:
        self.actions.append(action)
        self.rewards.append(clipped(self.spec, raw_reward))
        self.raw_rewards.append(raw_reward)
        self.probabilities.append(probability)
        self.stuck_frames.append(stuck_frames)
        self.raw_return += raw_reward
        if ended:
            self._final = compress(next_frame.tobytes())
            self._compress_block()
        else:
            self._add_row(next_frame.tobytes())
        # `length` must grow before `ended` is set. Otherwise another thread that is reading the step before could
        # mistake that step's next frame for the final one.
        self.length += 1
        self.truncated = truncated
        self.ended = ended

    def _add_row(self, frame: bytes) -> None:
        size = self.spec._frame_bytes
        if len(frame) != size:
            raise ValueError(f"a frame has {len(frame)} bytes, not {size}")
        if not self._filled:
            self.blocks.append(bytearray(BLOCK_ROWS * size))
        memoryview(self.blocks[-1])[self._filled * size : (self._filled + 1) * size] = frame
        self._filled += 1
        if self._filled == BLOCK_ROWS:
            self._compress_block()

    def _compress_block(self) -> None:
        if self._filled:
            self.blocks[-1] = compress(memoryview(self.blocks[-1])[: self._filled * self.spec._frame_bytes])
            self.compressed_rows += self._filled
            self._filled = 0

    def block(self, index: int) -> Buffer:
        block = self.blocks[index]
        if isinstance(block, bytearray):
            return block
        return inflate_unchecked(block, BLOCK_ROWS * self.spec._frame_bytes)

    def last_frame(self) -> Buffer:
        return inflate(self._final)
