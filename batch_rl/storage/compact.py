"""Tells a run that is stored without its frames from one that has lost them."""

from batch_rl.storage.layout import RunFolder, shard_file_name
from batch_rl.storage.manifest import Manifest


def is_playable(manifest: Manifest) -> bool:
    """Whether the run has all that is needed to play its episodes again."""
    return manifest.environment.kind != "custom" and "start_state" not in manifest.missing


def shards_to_make(folder: RunFolder, manifest: Manifest) -> set[int]:
    """Returns the index of each shard whose frames are made on first use.

    Those are the shards that have no frames' file, in a run that is only data and can be played again. A run that is
    trained needs its own files.
    """
    if not (folder.data_only and is_playable(manifest)):
        return set()
    missing = {path.name for path in folder.missing_files(info.index for info in manifest.shards)}
    return {info.index for info in manifest.shards if shard_file_name("observation", info.index) in missing}


def is_compact(folder: RunFolder, manifest: Manifest) -> bool:
    """Whether the run has no frames at all, and needs none."""
    return 0 < len(manifest.shards) == len(shards_to_make(folder, manifest))
