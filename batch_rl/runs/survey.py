"""Compares a run folder with its manifest, to find where the run can resume and which files are damaged."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from batch_rl.errors import UserError
from batch_rl.runs.checkpoints import Checkpoint, load_checkpoint, manifest_in_checkpoint
from batch_rl.runs.experiment import continues
from batch_rl.storage.files import FileError
from batch_rl.storage.layout import RunFolder, iteration_of, numbered_files
from batch_rl.storage.manifest import Manifest, read_manifest
from batch_rl.storage.metrics_file import read_metrics
from batch_rl.storage.shard import Shard
from batch_rl.storage.verify import collecting, verify_shard


def read_finished(folder: RunFolder) -> Manifest:
    """Reads the run's manifest, and adds the next iteration if a crash left only the manifest to be written."""
    listed = read_manifest(folder)
    if folder.checkpoint(listed.iterations).exists():
        newer = manifest_in_checkpoint(folder, listed.iterations)
        if newer and continues(newer, listed):
            return newer
    return listed


def is_kept_as_data(folder: RunFolder, manifest: Manifest) -> bool:
    """Whether a run is kept only as a dataset, so that its lack of checkpoints is no fault.

    A compact export (one without frames) and `repair --drop_lost` mark such a run with a spare manifest, the second
    copy that a checkpoint would otherwise hold. A plain copy of a complete run's shards counts too.
    """
    is_complete = manifest.iterations >= (manifest.planned_iterations or 0)
    copied = folder.data_only and is_complete and not manifest.offline
    return (copied or folder.spare_manifest.exists()) and not numbered_files(folder.checkpoints)


def has_results(folder: RunFolder, iteration: int) -> bool:
    """Whether the run has saved both the policy and the line of metrics of this iteration."""
    lines = read_metrics(folder) if folder.policy(iteration).exists() else []
    return any(line["iteration"] == iteration for line in lines)


class Survey(NamedTuple):
    """Says where a resume begins, and which finished iterations it must play again to replace lost files."""

    checkpoint: Checkpoint | None  # The newest one before the first broken shard, or None to start over.
    end: int  # The iteration after the last that must be played again.
    broken: frozenset[int]  # Shards that lack a file, or have a damaged one.
    faults: list[UserError]  # The problems that were found in the shards and the last checkpoint.

    @property
    def redo(self) -> range:
        """The finished iterations that must be played again. The range is empty for a sound run."""
        return range(self.checkpoint.manifest.iterations if self.checkpoint else 0, self.end)


def survey(folder: RunFolder, manifest: Manifest, shard_faults: Sequence[UserError] | None = None) -> Survey:
    """Checks a run's shards and checkpoints, and works out where it can resume.

    A caller that has checked the shards in full passes the result as `shard_faults`. Otherwise they get a quick
    check.
    """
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
    # Once the shards that it builds on are whole again, the run can go on from its newest checkpoint.
    end = 1 + max(index for index in broken if index < newest.manifest.iterations)
    return Survey(newest_checkpoint(folder, manifest, min(broken)), end, broken, faults)


def newest_checkpoint(folder: RunFolder, manifest: Manifest, before: int) -> Checkpoint | None:
    """Loads the newest usable checkpoint of an iteration below `before`. Returns None if there is none."""
    for iteration, _ in reversed(numbered_files(folder.checkpoints)):
        if iteration < before:
            with contextlib.suppress(UserError):
                return load_checkpoint(folder, manifest, iteration)
    return None
