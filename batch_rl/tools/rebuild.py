"""Restores observation files that are missing or damaged, by playing their episodes again."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from batch_rl.console.progress import advance, expect_steps
from batch_rl.dataset.reader import open_runs
from batch_rl.errors import UserError
from batch_rl.storage.discovery import PathLike, find_runs
from batch_rl.storage.files import atomic_write, install
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Run
from batch_rl.storage.npy import write_archive
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.storage.shard_writer import FramesWriter, frames_header
from batch_rl.storage.verify import collecting, verify_frames
from batch_rl.tools.replayer import Played, Replayer, difference, not_reproduced, playing


def rebuild_runs(
    path: PathLike, trust: bool, only: Sequence[Path] = ()
) -> Iterator[tuple[RunFolder, list[int]]]:
    """Rebuilds the runs under `path`, or `only` some. Yields each run with the numbers of its rebuilt shards."""
    runs = find_runs(only or path, with_data=True)  # A copy of a run needs its frames too.
    for run in runs:
        open_runs([run], need_frames=False)  # This raises if any other file is missing or renamed.
    expect_steps(sum(manifest.num_steps for _, manifest in runs))
    for run in runs:
        with playing(run, path, trust), RunLock(run[0]):
            rebuilt = _rebuild_run(run)
        yield run[0], rebuilt


def _rebuild_run(run: Run) -> list[int]:
    with Replayer(run) as replayer:
        return rebuild_shards(filter(_lacks_frames, replayer.shards), replayer)


def _lacks_frames(shard: Shard) -> bool:
    problems: list[UserError] = []
    with collecting(problems):
        verify_frames(shard)
    if not problems:
        advance(shard.info.steps)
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
        for number, log in played:
            if what := difference(log, StoredEpisode(shard, number), frames=False):
                raise not_reproduced(shard, f"the {what} of episode {number}")
            frames.add(log)
            advance(log.length)
        if frames.checksum != shard.info.checksums["observation"]:
            raise not_reproduced(shard, "the frames")
    install(shard.folder, scratch, shard.frames_path)  # A damaged file is set aside.
    path = shard.folder.sidecar(shard.info.index)
    sidecar = shard.read_whole_sidecar()
    if not np.array_equal(sidecar["block_size"], frames.block_sizes):  # Another version of libdeflate.
        with atomic_write(shard.folder, path) as file:
            write_archive(file, {**sidecar, "block_size": frames.block_sizes}, compress=True)
