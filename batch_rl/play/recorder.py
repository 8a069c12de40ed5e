"""Logs a pool's steps as episodes, and carries unfinished ones across a checkpoint."""

import collections
import zlib
from collections.abc import Container, Iterable

import numpy as np

from batch_rl.envs.group import IDLE
from batch_rl.envs.pool import Pool
from batch_rl.errors import UserError
from batch_rl.play.driver import FrameStacks, Move
from batch_rl.storage.episode import EpisodeLog
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag


class Recorder:
    """Logs each step that a pool takes. Call `start_shard`, and then `send` and `record` for every step."""

    def __init__(self, pool: Pool):
        self._pool = pool
        self.stacks = FrameStacks(pool)
        self.playing: dict[int, EpisodeLog] = {}  # By emulator.
        self.finished: list[EpisodeLog] = []  # The next shard's episodes, in the order in which they ended.
        self.finished_steps = 0
        self._unwritten: tuple[Move, list[float], list[int]] | None = None  # A step, its rewards and lives.
        self._resting: set[int] = set()  # The emulators whose next episode waits for the next shard.
        self.start_shard(0, finish_episodes=False)

    def start_shard(self, steps: int, *, finish_episodes: bool) -> None:
        """Sets when the next shard is full.

        With `finish_episodes`, no episode begins once `steps` steps are played, and the shard is full when those
        under way have ended. Short episodes end first, so only such a shard is a fair sample of a policy's play.
        Otherwise it is full once its finished episodes hold `steps` steps, and the others go into a later one.
        """
        self._wanted, self._finishes = steps, finish_episodes
        self._restack(self._resting)
        self._resting = set()
        self.steps = 0  # Played for this shard.

    @property
    def shard_is_full(self) -> bool:
        return (
            len(self._resting) == self._pool.size if self._finishes else self.finished_steps >= self._wanted
        )

    def send(self, move: Move) -> None:
        """Starts a step of the emulators that are not resting. It marks the others in `move`."""
        for emulator in self._resting:
            move.actions[emulator] = IDLE
        self._pool.send(move.actions, move.stuck, move.seeds)

    def record(self, move: Move, starts: dict[int, bytes]) -> list[EpisodeLog]:
        """Takes in the step that the pool has just finished. Returns the episodes that began.

        Unless an episode has ended, the step is left for `write`, so that it does not delay the next action.
        """
        pool = self._pool
        self.write()
        self._unwritten = move, pool.rewards.tolist(), pool.lives.tolist()
        self.steps += pool.size - len(self._resting)
        if starts:
            self._write(pool.frames, starts)
        if self._finishes and self.steps >= self._wanted:
            self._resting.update(starts)
        return self._open(starts)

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
        return _in_order_of_start(finished) if self._finishes else finished

    def arrays(self) -> dict[str, Array]:
        """Returns each unfinished episode's start state and actions, and a checksum of the current frames."""
        arrays = {"playing/checksum": np.array(self._checksum())}
        for i, episode in self.playing.items():
            arrays[f"playing/{i}/start"] = np.frombuffer(episode.start, np.uint8)
            if episode.noops:
                arrays[f"playing/{i}/noops"] = np.array(episode.noops)
            for name in ("actions", "probabilities", "stuck_frames"):
                arrays[f"playing/{i}/{name}"] = np.array(getattr(episode, name)[: episode.length])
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
        self._restack(self.playing)
        if self.finished or self._checksum() != arrays["playing/checksum"]:
            raise UserError(
                f"{pool.spec.game} did not repeat its unfinished episodes, so the run cannot resume. "
                "The environment must be deterministic, and of the version that began the run."
            )

    def _restack(self, emulators: Iterable[int]) -> None:
        """Takes these emulators' states from their logs. The stack of an idle one moves on with the others."""
        for i in emulators:
            self.stacks.frames[i] = self.playing[i].rows(self.playing[i].length, self._pool.spec.stack_size)

    def _checksum(self) -> int:
        stack = self._pool.spec.stack_size
        return zlib.crc32(
            b"".join(e.rows(e.length, stack).tobytes() for _, e in sorted(self.playing.items()))
        )


def _in_order_of_start(episodes: list[EpisodeLog]) -> list[EpisodeLog]:
    """Sorts a shard's episodes by when they began, so that its first ones are not its shortest."""
    clocks: collections.Counter[int] = collections.Counter()
    starts = []
    for episode in episodes:
        starts.append((clocks[episode.emulator], episode.emulator))
        clocks[episode.emulator] += episode.length
    return [episodes[i] for i in sorted(range(len(episodes)), key=starts.__getitem__)]
