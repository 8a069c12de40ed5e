"""Saves and loads checkpoints, and checks that each belongs to its run and iteration.

A checkpoint also holds copies of the manifest and of the metrics so far, from which those files can be restored.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from batch_rl.errors import UserError
from batch_rl.runs.experiment import same_run
from batch_rl.runs.saved import Saved, load, save
from batch_rl.storage.files import damaged
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, manifest_text, parse_manifest
from batch_rl.storage.provenance import Platform
from batch_rl.system.arrays import Array

if TYPE_CHECKING:
    from batch_rl.storage.metrics_file import Metrics
else:
    Metrics = dict  # Read as a `Metrics`, a line would lose the learner's own names.


@dataclass(frozen=True, kw_only=True)
class CheckpointRecord:
    """All that a checkpoint holds besides its arrays."""

    platform: Platform
    metrics: Metrics  # The iteration's own so far. Its evaluation comes after the checkpoint.
    earlier_metrics: list[Metrics] = field(default_factory=list)
    tick: int = 0  # How many steps each emulator of a learning run has taken.
    eval_noop_max: int | None = None  # The run's `Runner.eval_noop_max`.
    # `save_checkpoint` fills these in.
    commit: list[str | int | None] = field(default_factory=list)
    manifest: str | None = None


class Checkpoint(NamedTuple):
    """The state after an iteration, with the run's manifest as it then was."""

    record: CheckpointRecord
    saved: Saved
    folder: RunFolder
    manifest: Manifest


def save_checkpoint(
    folder: RunFolder, manifest: Manifest, record: CheckpointRecord, arrays: Mapping[str, Array]
) -> None:
    record = dataclasses.replace(record, commit=_commit_id(manifest), manifest=manifest_text(manifest))
    save(folder, folder.checkpoint(manifest.iterations - 1), record, arrays)


def load_checkpoint(folder: RunFolder, manifest: Manifest, iteration: int) -> Checkpoint:
    """Loads an iteration's checkpoint. Raises a UserError if it is damaged, or is of another run or iteration."""
    path, then = folder.checkpoint(iteration), manifest.until(iteration + 1)
    record, saved = load(path, CheckpointRecord)
    own = parse_manifest(record.manifest, path) if record.manifest else then
    if record.commit != _commit_id(then) or not same_run(own, then):
        raise damaged(path, "it belongs to another run or iteration")
    return Checkpoint(record, saved, folder, then)


def manifest_in_checkpoint(folder: RunFolder, iteration: int) -> Manifest | None:
    """Returns the copy of the manifest in an iteration's checkpoint, or None if no copy can be read."""
    with contextlib.suppress(UserError):
        record, saved = load(folder.checkpoint(iteration), CheckpointRecord)
        if record.manifest:
            return parse_manifest(record.manifest, saved.path)
    return None


def _commit_id(manifest: Manifest) -> list[str | int | None]:
    """Returns the values that tie a checkpoint to its run and iteration."""
    frames = manifest.shards[-1].checksums["observation"] if manifest.shards else None
    return [manifest.environment.game, manifest.agent, manifest.seed, manifest.iterations, frames]
