"""What a run folder holds, set against its manifest: where it can resume, and what stands in the way."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from batch_rl.dataset.files import FileError
from batch_rl.dataset.layout import RunFolder, iteration_of, numbered_files
from batch_rl.dataset.manifest import Manifest, read_manifest
from batch_rl.dataset.shard import Shard
from batch_rl.dataset.verify import collecting, verify_shard
from batch_rl.errors import UserError
from batch_rl.runs.checkpoints import Checkpoint, load_checkpoint, manifest_in_checkpoint
from batch_rl.runs.experiment import same_run
from batch_rl.runs.metrics import read_metrics


def read_finished(folder: RunFolder) -> Manifest:
    """The run's manifest, with the next iteration added if its commit lacks nothing but the manifest."""
    listed = read_manifest(folder)
    if folder.checkpoint(listed.iterations).exists():
        newer = manifest_in_checkpoint(folder, listed.iterations)
        if newer and continues(newer, listed):
            return newer
    return listed


def continues(newer: Manifest, older: Manifest) -> bool:
    """Whether `newer` is a manifest of the same run as `older`, with at least its iterations."""
    data = [[shard.checksums for shard in m.until(older.iterations).shards] for m in (newer, older)]
    return same_run(newer, older) and data[0] == data[1] and newer.iterations >= older.iterations


def is_kept_as_data(folder: RunFolder, manifest: Manifest) -> bool:
    """Whether a run is meant to have no checkpoint.

    A compact export and `repair --drop_lost` show that with a spare manifest. A plain copy of a complete run's
    shards needs none either.
    """
    copied = (
        folder.data_only and not manifest.source and manifest.iterations >= (manifest.planned_iterations or 0)
    )
    return (copied or folder.spare_manifest.exists()) and not numbered_files(folder.checkpoints)


def has_results(folder: RunFolder, iteration: int) -> bool:
    """Whether the run holds that iteration's policy and its line of metrics, as a complete run does of its last."""
    return folder.policy(iteration).exists() and any(
        line["iteration"] == iteration for line in read_metrics(folder)
    )


class Survey(NamedTuple):
    """Where a resume begins. If that is before the end of the manifest, it plays finished iterations again."""

    checkpoint: Checkpoint | None  # The newest one before the first broken shard. None: the start of the run.
    end: int  # The iteration after the last that must be played again.
    broken: frozenset[int]  # Shards that lack a file, or have a damaged one.
    faults: list[UserError]  # Why any must be.

    @property
    def redo(self) -> range:
        return range(self.checkpoint.manifest.iterations if self.checkpoint else 0, self.end)


def survey(folder: RunFolder, manifest: Manifest, shard_faults: Sequence[UserError] | None = None) -> Survey:
    """`shard_faults` are those of a full check. Without them, the shards get a quick one."""
    if shard_faults is None:
        shards = (Shard(folder, manifest, info) for info in manifest.shards)
        shard_faults = [error for shard in shards for error in verify_shard(shard, quick=True)]
    faults = list(shard_faults)
    broken = frozenset(iteration_of(error.path) for error in faults if isinstance(error, FileError))
    last = newest = None
    if manifest.iterations:
        with collecting(faults):
            last = load_checkpoint(folder, manifest, manifest.iterations - 1)
        newest = last or newest_checkpoint(folder, manifest, manifest.iterations - 1)
    if not broken or not newest or newest.manifest.iterations <= min(broken):
        return Survey(newest, manifest.iterations, broken, faults)
    # Once the shards that it builds on are whole again, the run can jump to its newest checkpoint.
    end = 1 + max(index for index in broken if index < newest.manifest.iterations)
    return Survey(newest_checkpoint(folder, manifest, min(broken)), end, broken, faults)


def newest_checkpoint(folder: RunFolder, manifest: Manifest, before: int) -> Checkpoint | None:
    for iteration, _ in reversed(numbered_files(folder.checkpoints)):
        if iteration < before:
            with contextlib.suppress(UserError):
                return load_checkpoint(folder, manifest, iteration)
    return None
