"""Logs a pool's steps as episodes, and carries unfinished ones across a checkpoint."""

import zlib
from collections.abc import Container

import numpy as np

from batch_rl.dataset.episode import EpisodeLog
from batch_rl.envs.group import IDLE
from batch_rl.envs.pool import Pool
from batch_rl.errors import UserError
from batch_rl.system.arrays import Array
from batch_rl.system.program import StopFlag
from batch_rl.training._acting import FrameStacks, Move


class Recorder:
    def __init__(self, pool: Pool):
        self._pool = pool
        self.stacks = FrameStacks(pool)
        self.playing: dict[int, EpisodeLog] = {}  # By emulator.
        self.finished: list[EpisodeLog] = []  # The next shard's episodes, in the order in which they ended.
        self.finished_steps = 0
        self._unwritten: tuple[Move, list[float], list[int]] | None = None  # A step, its rewards and lives.

    def begin(self, seeds: Array, starts: dict[int, bytes] | None = None) -> None:
        self._open(self._pool.reset(seeds, starts))

    def _open(self, begun: dict[int, bytes]) -> list[EpisodeLog]:
        pool = self._pool
        self.stacks.advance(begun)
        opened = [EpisodeLog(pool.spec, pool.first_frames[i], begun[i], i) for i in sorted(begun)]
        for episode in opened:
            self.playing[episode.emulator] = episode
            episode.noops = pool.noops(episode.emulator)
            if pool.spec.kind == "atari":
                episode.lives.append(pool.first_lives.item(episode.emulator))
        return opened

    def record(self, move: Move, begun: dict[int, bytes]) -> list[EpisodeLog]:
        """Takes in the step that the pool has just finished. Returns the episodes that began.

        Unless an episode has ended, the step is left for `write`, so that it does not delay the next action.
        """
        pool = self._pool
        self.write()
        self._unwritten = move, pool.rewards.tolist(), pool.lives.tolist()
        if begun:
            self._write(pool.frames, begun)
        return self._open(begun)

    def write(self) -> None:
        """Adds the last step to the episodes' logs, unless `record` has already done so."""
        if self._unwritten:
            self._write(self.stacks.frames[:, -1], ())

    def _write(self, frames: Array, ended: Container[int]) -> None:
        assert self._unwritten
        (move, rewards, lives), self._unwritten = self._unwritten, None
        for i, (action, chance, stuck, reward) in enumerate(
            zip(move.actions, move.probabilities, move.stuck.tolist(), rewards, strict=True)
        ):
            if action == IDLE:
                continue
            episode, ends = self.playing[i], i in ended
            if episode.lives:
                episode.lives.append(lives[i])
            episode.add_step(
                action,
                reward,
                frames[i],
                ended=ends,
                truncated=ends and self._pool.truncated.item(i),
                probability=chance,
                stuck_frames=stuck,
            )
            if ends:
                self.finished.append(episode)
                self.finished_steps += episode.length

    def take_finished(self) -> list[EpisodeLog]:
        finished, self.finished, self.finished_steps = self.finished, [], 0
        return finished

    def arrays(self) -> dict[str, Array]:
        """Returns each unfinished episode's start state and actions, and a checksum of the current frames."""
        arrays = {"playing/checksum": np.array(self._checksum())}
        for i, episode in self.playing.items():
            arrays[f"playing/{i}/start"] = np.frombuffer(episode.start, np.uint8)
            if episode.noops:
                arrays[f"playing/{i}/noops"] = np.array(episode.noops)
            for name in ("actions", "probabilities", "stuck_frames"):
                arrays[f"playing/{i}/{name}"] = np.array(getattr(episode, name))
        return arrays

    def restore(self, arrays: dict[str, Array], stop: StopFlag) -> None:
        """Plays the unfinished episodes again, timed so that all reach their last step together."""
        pool = self._pool
        emulators = range(pool.size)
        seeds = np.array([arrays.get(f"playing/{i}/noops", 0) for i in emulators], np.int64)
        self.begin(seeds, {i: arrays[f"playing/{i}/start"].tobytes() for i in emulators})
        longest = max(len(arrays[f"playing/{i}/actions"]) for i in emulators)

        def by_tick(name: str, filler: int) -> Array:
            columns = [arrays[f"playing/{i}/{name}"] for i in emulators]
            return np.stack(
                [np.pad(c, (longest - len(c), 0), constant_values=filler) for c in columns], axis=1
            )

        for actions, chances, stuck in zip(
            by_tick("actions", IDLE), by_tick("probabilities", 0), by_tick("stuck_frames", 0), strict=True
        ):
            stop.check()
            move = Move(actions.tolist(), chances.tolist(), stuck, seeds)
            pool.send(move.actions, move.stuck, move.seeds)
            self.record(move, pool.receive())
        self.write()
        for i, episode in self.playing.items():
            self.stacks.frames[i] = episode.rows(episode.length, pool.spec.stack_size)
        if self.finished or self._checksum() != arrays["playing/checksum"]:
            raise UserError(
                f"{pool.spec.game} did not repeat its unfinished episodes, so the run cannot resume. "
                "The environment must be deterministic, and of the version that began the run."
            )

    def _checksum(self) -> int:
        return zlib.crc32(self.stacks.frames.tobytes())
