"""Plays and writes the shards of `batch_rl.collect`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.console.wording import counted
from batch_rl.envs.pool import Pool
from batch_rl.errors import UserError
from batch_rl.play._outside_policy import OutsidePolicy
from batch_rl.play.driver import Chance, count_workers, reset_seeds
from batch_rl.play.recorder import Recorder
from batch_rl.play.streams import Stream, random_stream
from batch_rl.runs.saved import Saved, load, save
from batch_rl.storage.appender import Appender
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.provenance import Platform
from batch_rl.system.machine import library_versions
from batch_rl.system.signals import StopFlag


@dataclass(frozen=True)
class _Unfinished:
    """The record of `.unfinished.npz`, whose arrays are the episodes that an interruption left under way."""

    shards: int  # How many the dataset had then.
    first_emulator: int
    ale_py: str


class Collector:
    """Adds shards to a dataset. The caller must hold the folder's lock.

    An interruption saves the episodes that have ended, which are the short ones. So it also saves how far the others
    have come, and the next call finishes them.
    """

    def __init__(self, folder: RunFolder, lock: RunLock, manifest: Manifest, player: OutsidePolicy):
        self._folder, self._player, self._appender = folder, player, Appender(folder, lock, manifest)
        self._unfinished = self._load_unfinished()
        # Re-simulation assumes that the episodes of one emulator number follow each other from a freshly loaded
        # ROM. So new emulators get numbers that no earlier call used.
        self._first_emulator = manifest.iterations * manifest.num_envs

    @property
    def manifest(self) -> Manifest:
        return self._appender.manifest

    def has_all(self, steps: int) -> bool:
        return self.manifest.num_steps >= steps and not self._unfinished

    def run(self, steps: int, shard_steps: int) -> None:
        manifest = self.manifest
        self._appender.commit(manifest)
        rng = random_stream(manifest.seed or 0, Stream.ACTING, manifest.iterations)
        seeds = reset_seeds(rng.random(manifest.num_envs))
        chance = Chance(manifest.environment, manifest.num_envs, rng)
        with self._emulators() as (pool, recorder), ProgressBar() as bar:
            if not recorder.playing:
                recorder.begin(seeds)
            self._player.begin(recorder.playing)
            while not self.has_all(steps):
                before = self.manifest.num_steps + sum(
                    episode.length for episode in recorder.playing.values()
                )
                recorder.start_shard(min(shard_steps, steps - before), finish_episodes=True)
                try:
                    while not recorder.shard_is_full:
                        self._step(pool, recorder, chance)
                        played = before + recorder.steps
                        last = ", finishing the last episodes" if played >= steps else ""
                        bar.show(min(1.0, played / steps), f"{played:,} steps{last}")
                finally:
                    if episodes := recorder.take_finished():
                        self._commit(episodes, recorder)

    def _step(self, pool: Pool, recorder: Recorder, chance: Chance) -> None:
        move = self._player.move(recorder.stacks.frames, chance.draw())
        recorder.send(move)
        recorder.write()
        begun = recorder.record(move, pool.receive())
        self._player.see(move, pool.lost_life, begun)

    @contextlib.contextmanager
    def _emulators(self) -> Iterator[tuple[Pool, Recorder]]:
        """Starts the emulators, in the middle of the last call's unfinished episodes if it left any."""
        spec, size = self.manifest.environment, self.manifest.num_envs
        workers = count_workers(None, spec, size, accelerator=False)
        if self._unfinished:
            with Pool(spec, size, workers) as pool:
                if recorder := _restored(pool, *self._unfinished):
                    self._first_emulator = self._unfinished[0].first_emulator
                    yield pool, recorder
                    return
            say(
                "Note: The last call's unfinished episodes could not be played again, so new ones take their place."
            )
        with Pool(spec, size, workers) as pool:
            yield pool, Recorder(pool)

    def _load_unfinished(self) -> tuple[_Unfinished, Saved] | None:
        with contextlib.suppress(UserError):
            record, saved = load(self._folder.unfinished, _Unfinished)
            if record.shards == self.manifest.iterations:
                return record, saved
        return None

    def _commit(self, episodes: list[EpisodeLog], recorder: Recorder) -> None:
        folder, versions = self._folder, library_versions()
        for episode in episodes:
            episode.emulator += self._first_emulator
        manifest = self._appender.write(episodes, Platform(versions=versions))
        shard = manifest.shards[-1]
        if not recorder.shard_is_full:
            record = _Unfinished(manifest.iterations, self._first_emulator, versions["ale-py"])
            save(folder, folder.unfinished, record, recorder.arrays())
        missing = () if self._player.gives_probabilities else ("action_probability",)
        self._appender.commit(
            dataclasses.replace(manifest, missing=missing, python_policy=self._player.record())
        )
        self._unfinished = None
        if recorder.shard_is_full:
            folder.unfinished.unlink(missing_ok=True)
        size = f"{shard.steps:,} steps, {counted(shard.episodes, 'episode')}"
        say(f"Shard {shard.index}: {size}, mean return {shard.mean_return:,.1f}")
        if not recorder.shard_is_full:
            say(
                "These episodes ended first, so they are the short ones. Call collect again to finish the others."
            )


def _restored(pool: Pool, record: _Unfinished, saved: Saved) -> Recorder | None:
    # Saved emulator states are tied to the version of ale-py, which would accept a foreign one silently.
    if record.ale_py == library_versions()["ale-py"]:
        with contextlib.suppress(UserError):
            recorder = Recorder(pool)
            recorder.restore(saved.arrays, StopFlag())
            return recorder
    return None
