"""The listener that logs each step in its episode, and carries unfinished episodes across a checkpoint."""

import collections
import zlib

import numpy as np

from batch_rl.envs.pool import IDLE
from batch_rl.errors import UserError
from batch_rl.play.driver import Driver, Start, Tick
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.signals import StopFlag

_RECENT_EPISODES = 20


class Recorder:
    def __init__(self, spec: EnvironmentSpec):
        self._spec = spec
        self.playing: dict[int, EpisodeLog] = {}  # By emulator, and in their order.
        self.finished: list[EpisodeLog] = []  # The next shard's episodes, in the order in which they ended.
        self.finished_steps = 0
        self.recent_return: float | None = None  # The mean of the last few of them, for a progress bar.

    def begin(self, start: Start) -> None:
        episode = EpisodeLog(self._spec, start.frame, start.state, start.emulator)
        episode.noops = start.noops
        if self._spec.kind == "atari":
            episode.lives.append(start.lives)
        self.playing[start.emulator] = episode

    def add(self, tick: Tick) -> None:
        actions, probabilities, stuck, rewards, lives, frames, ended = tick
        for i, episode in self.playing.items():
            if actions[i] == IDLE:
                continue
            if episode.lives:
                episode.lives.append(lives[i])
            episode.add_step(
                actions[i],
                rewards[i],
                frames[i],
                ended=i in ended,
                truncated=ended.get(i, False),
                probability=probabilities[i],
                stuck_frames=stuck[i],
            )
            if episode.ended:
                self.finished.append(episode)
                self.finished_steps += episode.length
                recent = self.finished[-_RECENT_EPISODES:]
                self.recent_return = sum(e.raw_return for e in recent) / len(recent)

    def take_finished(self) -> list[EpisodeLog]:
        finished, self.finished, self.finished_steps, self.recent_return = self.finished, [], 0, None
        return finished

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
            driver.send((actions.tolist(), probabilities.tolist()), stuck, seeds)
            driver.receive()
        driver.tell_listener()
        driver.rest_only(())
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
