"""Which checkpoints a run can go on from, and what else they remember of it.

A checkpoint also holds the manifest of its commit and the metrics so far, so that neither file is the only copy.
Those that version 0.1 wrote do not.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from batch_rl.dataset.files import damaged
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import Manifest, manifest_text, parse_manifest
from batch_rl.errors import UserError
from batch_rl.runs.experiment import same_run
from batch_rl.runs.metrics import Record
from batch_rl.runs.saved import Saved, load, save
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
    """Raises unless the file is whole, and is this run's checkpoint of that iteration."""
    path, then = folder.checkpoint(iteration), manifest.until(iteration + 1)
    saved = load(path)
    own = parse_manifest(saved.record["manifest"], path) if "manifest" in saved.record else then
    if saved.record.get("commit") != _commit_id(then) or not same_run(own, then):
        raise damaged(path, "it belongs to another run or iteration")
    return Checkpoint(saved, folder, then)


def manifest_in_checkpoint(folder: RunFolder, iteration: int) -> Manifest | None:
    """The manifest of that iteration's commit, if its checkpoint is whole and has one."""
    with contextlib.suppress(UserError):
        saved = load(folder.checkpoint(iteration))
        if "manifest" in saved.record:
            return parse_manifest(saved.record["manifest"], saved.path)
    return None


def _commit_id(manifest: Manifest) -> list[Any]:
    """Ties a checkpoint to its place in its run."""
    frames = manifest.shards[-1].checksums["observation"] if manifest.shards else None
    return [manifest.environment.game, manifest.agent, manifest.seed, manifest.iterations, frames]
