"""Restores observation files that are missing or damaged, by playing their episodes again."""

import contextlib
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from batch_rl.console.progress import advance, expect_steps
from batch_rl.console.wording import counted, format_duration
from batch_rl.dataset.reader import open_runs
from batch_rl.envs.atari import atari_environment
from batch_rl.errors import UserError
from batch_rl.jobs.cost import random_play
from batch_rl.playback.checks import checked
from batch_rl.playback.replayer import Played, Replayer, replay_each
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.files import atomic_write, install
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Run
from batch_rl.storage.npy import write_archive
from batch_rl.storage.shard import Shard
from batch_rl.storage.shard_writer import FramesWriter, frames_header
from batch_rl.storage.verify import collecting, verify_frames
from batch_rl.system.machine import usable_cores

_GAMES_TIMED = 3
_SHARE_OF_BARE = 0.85  # Rebuilding's speed, as a share of the emulator's alone.


def estimate_of_time(steps: Mapping[str, int]) -> str | None:
    """Returns a sentence on how long it takes to make so many frames of each game, from a moment's random play.

    It is None if there are none to make, or if they are not Atari's.
    """
    rates = []
    for game in sorted((game for game in steps if steps[game]), key=steps.__getitem__)[-_GAMES_TIMED:]:
        with contextlib.suppress(UserError):
            rates.append(random_play(atari_environment(game), steps=600).steps_per_second)
    if not rates:
        return None
    total, cores = sum(steps.values()), usable_cores()
    duration = format_duration(1 + total / (statistics.harmonic_mean(rates) * cores * _SHARE_OF_BARE))
    return f"Making the frames of {total:,} steps should take about {duration} on {counted(cores, 'core')}."


def rebuild_runs(runs: Sequence[Run], named: PathLike, trust: bool) -> Iterator[tuple[RunFolder, list[int]]]:
    """Rebuilds runs in the folder that the user `named`. Yields each with the numbers of its rebuilt shards."""
    for run in runs:
        open_runs([run], need_frames=False)  # This raises if any other file is missing or renamed.
    expect_steps(sum(manifest.num_steps for _, manifest in runs))
    return replay_each(runs, _rebuild_run, named, trust)


def _rebuild_run(replayer: Replayer) -> tuple[RunFolder, list[int]]:
    with RunLock(replayer.folder):
        return replayer.folder, rebuild_shards(filter(_lacks_frames, replayer.shards), replayer)


def _lacks_frames(shard: Shard) -> bool:
    problems: list[UserError] = []
    with collecting(problems):
        verify_frames(shard)
    if not problems:
        advance(shard.info.steps, skipped=True)
    return bool(problems)


def rebuild_shards(shards: Iterable[Shard], replayer: Replayer) -> list[int]:
    """Rebuilds these shards in order, and returns their numbers."""
    rebuilt = []
    for shard, played in replayer.play((shard, range(shard.info.episodes)) for shard in shards):
        _write_frames(shard, played)
        rebuilt.append(shard.info.index)
    return rebuilt


def _write_frames(shard: Shard, played: Played) -> None:
    scratch = shard.folder.staging / shard.frames_path.name
    with atomic_write(shard.folder, scratch) as file:
        frames = FramesWriter(file, frames_header(shard.spec, shard.info.rows))
        for _, log in checked(shard, played):
            frames.add(log)
            advance(log.length)
    install(shard.folder, scratch, shard.frames_path)  # A damaged file is set aside.
    path = shard.folder.sidecar(shard.info.index)
    sidecar = shard.read_whole_sidecar()
    if not np.array_equal(sidecar["block_size"], frames.block_sizes):  # Another version of libdeflate.
        with atomic_write(shard.folder, path) as file:
            write_archive(file, {**sidecar, "block_size": frames.block_sizes}, compress=True)
