"""The listener that logs each step in its episode, and carries unfinished episodes across a checkpoint."""

import array
import collections
import functools
import operator
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from batch_rl.envs.board import IDLE, Board, Report
from batch_rl.errors import UserError
from batch_rl.frames.blocks import BLOCK_ROWS
from batch_rl.play.driver import Driver, Start
from batch_rl.storage.compression import Buffer
from batch_rl.storage.episode import TRUNCATED, EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag

_RECENT_EPISODES = 20


class _Episode(EpisodeLog):
    """An episode whose emulator compresses its frames. Until a block has arrived, it is read from the board.

    Until the episode ends, its `length` and its arrays lack the steps that it has yet to take from the board.
    """

    def __init__(self, board: Board, start: Start):
        super().__init__(board.spec, None, start.state, start.emulator)
        self._board, self.first_tick, self.noops = board, board.tick, start.noops
        if board.spec.kind == "atari":
            self.lives.append(start.lives)

    def take_steps(self, tick: int) -> None:
        """Takes its steps from the board, up to those of `tick`."""
        slots = self._board.slots.last(tick - self.first_tick - self.length, tick)[:, self.emulator]
        columns: list[tuple[array.array[Any], Array]] = [
            (self.actions, slots["step"]["action"]),
            (self.rewards, slots["step"]["reward"]),
            (self.raw_rewards, slots["raw_reward"]),
            (self.probabilities, slots["probability"]),
            (self.stuck_frames, slots["stuck"]),
        ]
        if self.lives:
            columns.append((self.lives, slots["lives"]))
        for values, new in columns:
            values.frombytes(new.astype(values.typecode).tobytes())
        # One after another: `sum` rounds differently from one Python to the next.
        self.raw_return = functools.reduce(operator.add, slots["raw_reward"].tolist(), self.raw_return)
        self.length += len(slots)

    def add_block(self, member: bytes) -> None:
        self.blocks.append(member)
        self.compressed_rows += BLOCK_ROWS

    def end(self, final: bytes) -> None:
        self.take_steps(self._board.tick)
        truncated = self._board.slots[self._board.tick]["step"]["ending"].item(self.emulator) == TRUNCATED
        self.compressed_rows = self.length + self.spec.stack_size - 1
        self._final, self.truncated = final, truncated
        self.ended = True

    def block(self, index: int) -> Buffer:
        if index >= len(self.blocks):
            rows = self._board.block(self.emulator, self.first_tick, index)
            if index >= len(self.blocks):  # If it has arrived meanwhile, the board may have moved on.
                return rows.data.cast("B")
        return super().block(index)


class Recorder:
    """Listens to the driver of a pool that `logs`."""

    def __init__(self, spec: EnvironmentSpec):
        self._spec = spec
        self.playing: dict[int, _Episode] = {}  # By emulator, and in their order.
        self.finished: list[EpisodeLog] = []  # The next shard's episodes, in the order in which they ended.
        self.finished_steps = 0
        self.recent_return: float | None = None  # The mean of the last few of them, for a progress bar.
        self._tick = 0  # The last that it has heard of.

    def begin(self, board: Board, start: Start) -> None:
        assert board.logs
        self.playing[start.emulator], self._tick = _Episode(board, start), board.tick

    def add(self, board: Board, report: Report, resting: Collection[int]) -> None:
        self._tick = board.tick
        for emulator in resting:
            self.playing[emulator].first_tick += 1
        for emulator, member in report.blocks:
            self.playing[emulator].add_block(member)
        if board.slots.is_full(board.tick):
            self._take_steps()
        for emulator in sorted(report.finals):
            episode = self.playing[emulator]
            episode.end(report.finals[emulator])
            self.finished.append(episode)
            self.finished_steps += episode.length
            recent = self.finished[-_RECENT_EPISODES:]
            self.recent_return = sum(e.raw_return for e in recent) / len(recent)

    def _take_steps(self) -> None:
        for episode in self.playing.values():
            episode.take_steps(self._tick)

    @property
    def playing_steps(self) -> int:
        return sum(self._tick - episode.first_tick for episode in self.playing.values())

    def take_finished(self) -> list[EpisodeLog]:
        finished, self.finished, self.finished_steps, self.recent_return = self.finished, [], 0, None
        return finished

    def arrays(self) -> dict[str, Array]:
        """Returns each unfinished episode's start state and actions, and a checksum of the current frames."""
        self._take_steps()
        arrays = {"playing/checksum": np.array(self._checksum())}
        for i, episode in self.playing.items():
            arrays[f"playing/{i}/start"] = np.frombuffer(episode.start, np.uint8)
            if episode.noops:
                arrays[f"playing/{i}/noops"] = np.array(episode.noops)
            for name in ("actions", "probabilities", "stuck_frames"):
                arrays[f"playing/{i}/{name}"] = np.array(getattr(episode, name)[: episode.length])
        return arrays

    def restore(self, driver: Driver, arrays: dict[str, Array], stop: StopFlag) -> None:
        """Plays the unfinished episodes again on the driver that it listens to. All reach their last step together."""
        emulators = range(driver.pool.size)
        seeds = np.array([arrays.get(f"playing/{i}/noops", 0) for i in emulators], np.int64)
        driver.reset(seeds, {i: arrays[f"playing/{i}/start"].tobytes() for i in emulators})
        longest = max(len(arrays[f"playing/{i}/actions"]) for i in emulators)

        def by_tick(name: str, filler: int) -> Array:
            columns = [arrays[f"playing/{i}/{name}"] for i in emulators]
            padded = [np.pad(c, (longest - len(c), 0), constant_values=filler) for c in columns]
            return np.stack(padded, axis=1)

        logged = by_tick("actions", IDLE), by_tick("probabilities", 0), by_tick("stuck_frames", 0)
        for actions, probabilities, stuck in zip(*logged, strict=True):
            stop.check()
            driver.rest_only(np.flatnonzero(actions == IDLE).tolist())
            driver.send((actions.tolist(), probabilities.tolist()), stuck.tolist(), seeds.tolist())
            driver.receive()
        driver.rest_only(())
        self._take_steps()
        if self.finished or self._checksum() != arrays["playing/checksum"]:
            raise UserError(
                f"{self._spec.game} did not repeat its unfinished episodes, so the run cannot resume. "
                "The environment must be deterministic, and of the version that began the run."
            )

    def _checksum(self) -> int:
        states = (episode.rows(episode.length, self._spec.stack_size) for episode in self.playing.values())
        return zlib.crc32(b"".join(state.tobytes() for state in states))


def in_order_of_start(episodes: list[EpisodeLog]) -> list[EpisodeLog]:
    """Sorts the episodes of one `Driver.play` by when they began, so that a shard's first are not its shortest."""
    clocks: collections.Counter[int] = collections.Counter()
    starts = []
    for episode in episodes:
        starts.append((clocks[episode.emulator], episode.emulator))
        clocks[episode.emulator] += episode.length
    return [episodes[i] for i in sorted(range(len(episodes)), key=starts.__getitem__)]
