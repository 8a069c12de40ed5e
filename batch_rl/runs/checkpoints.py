"""Saves and loads checkpoints, and checks that each belongs to its run and iteration.

A checkpoint also holds copies of the manifest and of the metrics so far, from which those files can be restored.
Checkpoints written by version 0.1 lack these copies.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batch_rl.errors import UserError
from batch_rl.runs.experiment import same_run
from batch_rl.runs.metrics import Record
from batch_rl.runs.saved import Saved, load, save
from batch_rl.storage.files import damaged
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, manifest_text, parse_manifest
from batch_rl.system.arrays import Array


class Checkpoint(NamedTuple):
    """The state after an iteration, with the run's manifest as it then was."""

    saved: Saved
    folder: RunFolder
    manifest: Manifest

    @property
    def earlier_metrics(self) -> list[Record]:
        return list(map(dict, self.saved.record.get("earlier_metrics", ())))


def save_checkpoint(
    folder: RunFolder,
    manifest: Manifest,
    record: Mapping[str, Any],
    arrays: Mapping[str, Array],
    earlier_metrics: Sequence[Record],
) -> None:
    copies = {
        "commit": _commit_id(manifest),
        "manifest": manifest_text(manifest),
        "earlier_metrics": [list(line.items()) for line in earlier_metrics],  # As pairs, to keep their order.
    }
    save(folder, folder.checkpoint(manifest.iterations - 1), {**record, **copies}, arrays)


def load_checkpoint(folder: RunFolder, manifest: Manifest, iteration: int) -> Checkpoint:
    """Loads an iteration's checkpoint. Raises a UserError if it is damaged, or is of another run or iteration."""
    path, then = folder.checkpoint(iteration), manifest.until(iteration + 1)
    saved = load(path)
    own = parse_manifest(saved.record["manifest"], path) if "manifest" in saved.record else then
    if saved.record.get("commit") != _commit_id(then) or not same_run(own, then):
        raise damaged(path, "it belongs to another run or iteration")
    return Checkpoint(saved, folder, then)


def manifest_in_checkpoint(folder: RunFolder, iteration: int) -> Manifest | None:
    """Returns the copy of the manifest in an iteration's checkpoint, or None if no copy can be read."""
    with contextlib.suppress(UserError):
        saved = load(folder.checkpoint(iteration))
        if "manifest" in saved.record:
            return parse_manifest(saved.record["manifest"], saved.path)
    return None


def _commit_id(manifest: Manifest) -> list[Any]:
    """Returns the values that tie a checkpoint to its run and iteration."""
    frames = manifest.shards[-1].checksums["observation"] if manifest.shards else None
    return [manifest.environment.game, manifest.agent, manifest.seed, manifest.iterations, frames]
