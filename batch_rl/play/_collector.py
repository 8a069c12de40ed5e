"""Plays and writes the shards of `batch_rl.collect`."""

import contextlib
import dataclasses
from collections.abc import Iterator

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
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest, write_manifest
from batch_rl.storage.set_aside import set_aside
from batch_rl.storage.shard_writer import write_shard
from batch_rl.system.machine import library_versions
from batch_rl.system.signals import StopFlag

PROTOCOL = "not the 2019 protocol: a Python policy played"


class Collector:
    """Adds shards to a dataset. The caller must hold the folder's lock.

    An interruption saves the episodes that have ended, which are the short ones. So it also saves how far the others
    have come, and the next call finishes them.
    """

    def __init__(self, folder: RunFolder, lock: RunLock, manifest: Manifest, player: OutsidePolicy):
        self._folder, self._lock, self.manifest, self._player = folder, lock, manifest, player
        self._unfinished = self._load_unfinished()
        # Re-simulation assumes that the episodes of one emulator number follow each other from a freshly loaded
        # ROM. So new emulators get numbers that no earlier call used.
        self._first_emulator = manifest.iterations * manifest.num_envs

    def has_all(self, steps: int) -> bool:
        return self.manifest.num_steps >= steps and not self._unfinished

    def run(self, steps: int, shard_steps: int) -> None:
        manifest = self.manifest
        write_manifest(self._folder, manifest, spare=True)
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
        if saved := self._unfinished:
            with Pool(spec, size, workers) as pool:
                if recorder := _restored(pool, saved):
                    self._first_emulator = saved.record["first_emulator"]
                    yield pool, recorder
                    return
            say(
                "Note: The last call's unfinished episodes could not be played again, so new ones take their place."
            )
        with Pool(spec, size, workers) as pool:
            yield pool, Recorder(pool)

    def _load_unfinished(self) -> Saved | None:
        with contextlib.suppress(UserError):
            saved = load(self._folder.unfinished)
            if saved.record.get("shards") == self.manifest.iterations:
                return saved
        return None

    def _commit(self, episodes: list[EpisodeLog], recorder: Recorder) -> None:
        folder, manifest = self._folder, self.manifest
        self._lock.check()
        for path in filter(lambda path: path.exists(), folder.shard_files(manifest.iterations)):
            say(f"Note: An unfinished file was in the way. It is now {set_aside(folder, path)}")
        for episode in episodes:
            episode.emulator += self._first_emulator
        versions = library_versions()
        platform = {**versions, "protocol": PROTOCOL, "policy": self._player.record()}
        shard = write_shard(folder, manifest.iterations, manifest.num_rows, episodes, platform)
        if not recorder.shard_is_full:
            facts = {
                "shards": shard.index + 1,
                "first_emulator": self._first_emulator,
                "ale-py": versions["ale-py"],
            }
            save(folder, folder.unfinished, facts, recorder.arrays())
        missing = () if self._player.gives_probabilities else ("action_probability",)
        self.manifest = dataclasses.replace(manifest.with_shard(shard), missing=missing)
        write_manifest(folder, self.manifest, spare=True)
        self._unfinished = None
        if recorder.shard_is_full:
            folder.unfinished.unlink(missing_ok=True)
        size = f"{shard.steps:,} steps, {counted(shard.episodes, 'episode')}"
        say(f"Shard {shard.index}: {size}, mean return {shard.mean_return:,.1f}")
        if not recorder.shard_is_full:
            say(
                "These episodes ended first, so they are the short ones. Call collect again to finish the others."
            )


def _restored(pool: Pool, saved: Saved) -> Recorder | None:
    # Saved emulator states are tied to the version of ale-py, which would accept a foreign one silently.
    if saved.record["ale-py"] == library_versions()["ale-py"]:
        with contextlib.suppress(UserError):
            recorder = Recorder(pool)
            recorder.restore(saved.arrays, StopFlag())
            return recorder
    return None
