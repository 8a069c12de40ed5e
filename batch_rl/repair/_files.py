"""Mends single files of a run from what its other files hold."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from batch_rl.errors import UserError
from batch_rl.storage.episode import compress
from batch_rl.storage.faults import lookalikes
from batch_rl.storage.files import atomic_write, install
from batch_rl.storage.layout import SHARD_FIELDS, RunFolder
from batch_rl.storage.npy import checksum, npy_bytes
from batch_rl.storage.shard import Shard
from batch_rl.storage.shard_writer import invalid_range
from batch_rl.system.arrays import Array


@dataclasses.dataclass(frozen=True)
class AsRenamed(RunFolder):
    """A view of a run in which each missing shard file is replaced by a file with nearly its name, if any.

    Many tools alter the `$` in the names. This view lets such files be checked before they are renamed.
    """

    others: Mapping[Path, Path] = dataclasses.field(hash=False)

    @classmethod
    def of(cls, folder: RunFolder) -> "AsRenamed":
        return cls(folder.root, lookalikes(folder))

    def shard_file(self, field: str, index: int) -> Path:
        path = super().shard_file(field, index)
        return self.others.get(path, path)


def field_of(shard: Shard, path: Path) -> str | None:
    """Returns the name of the shard's array that a file holds, or None for the sidecar (its file in `meta/`)."""
    return next(
        (name for name in SHARD_FIELDS if shard.folder.shard_file(name, shard.info.index) == path), None
    )


def derived(shard: Shard, field: str | None) -> bytes | None:
    """Recomputes a small shard file from the manifest and sidecar. Returns None unless its checksum matches."""
    with contextlib.suppress(UserError):
        if (
            field
            and (values := _derive(shard, field)) is not None
            and checksum(values) == shard.info.checksums[field]
        ):
            return compress(npy_bytes(values))
    return None


def _derive(shard: Shard, field: str) -> Array | None:
    rows = shard.info.rows
    if field == "add_count":
        return np.array(rows, np.int64)
    if field == "invalid_range":
        return invalid_range(rows, shard.spec.stack_size)
    if field == "terminal":
        return np.isin(np.arange(rows), shard.table.first_row + shard.table.length - 1).astype(np.uint8)
    if field == "reward":
        (raw,) = shard.read_sidecar("raw_reward")
        return np.clip(raw, -1, 1) if shard.spec.clip_rewards else raw
    return None


def replace_file(folder: RunFolder, path: Path, data: bytes) -> None:
    """Writes a file, and then sets aside whatever had its name. So a full disk leaves that in its place."""
    scratch = folder.staging / path.name
    with atomic_write(folder, scratch) as file:
        file.write(data)
    install(folder, scratch, path)
