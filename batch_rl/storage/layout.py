"""Where each file of a run folder lives."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

ROW_FIELDS = ("observation", "action", "reward", "terminal")
SHARD_FIELDS = (*ROW_FIELDS, "add_count", "invalid_range")

_NUMBERED = re.compile(r"(?:.*_ckpt|meta|policy|checkpoint)\.(\d+)\.(?:gz|npz)")


def shard_file_name(field: str, index: int) -> str:
    """Returns dopamine's name for one array of a shard."""
    prefix = "$store$_" if field in ROW_FIELDS else ""
    return f"{prefix}{field}_ckpt.{index}.gz"


def numbered_files(folder: Path) -> list[tuple[int, Path]]:
    """Returns the per-iteration files in `folder` with their iterations, oldest first."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted((int(match[1]), path) for path in paths if (match := _NUMBERED.fullmatch(path.name)))


@dataclass(frozen=True)
class _Inside:
    """An attribute of a `RunFolder` whose value is the path of this name in it."""

    name: str

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.root / self.name


@dataclass(frozen=True)
class RunFolder:
    """The paths of one run."""

    root: Path

    manifest = _Inside("manifest.json")
    config = _Inside("config.gin")
    metrics = _Inside("metrics.jsonl")
    replay_logs = _Inside("replay_logs")
    meta = _Inside("meta")
    policies = _Inside("policies")
    checkpoints = _Inside("checkpoints")
    evaluations = _Inside("evaluations")  # `batch-rl evaluate` keeps its results here, for reports.
    set_aside = _Inside("set_aside")  # Files that were in the way go here, and are never deleted.
    redo_permit = _Inside("redo.txt")  # `repair` writes it to let a resume play many iterations again.
    given_up = _Inside("lost.txt")  # `repair --drop_lost` lists policies here, and `verify` then skips them.

    lock = _Inside(".lock")
    staging = _Inside(".staging")  # Files are written here and renamed, so all that are in place are whole.
    spare_manifest = _Inside(".manifest.spare")  # A second copy, where there is no checkpoint to hold one.
    job_record = _Inside(".job.json")  # The launcher's record of the job. It may exist before the run starts.
    unfinished = _Inside(".unfinished.npz")  # The episodes that an interrupted `collect` had under way.
    downloads = _Inside(".downloads")  # The downloads that an interrupted `pull` had under way.

    def shard_file(self, field: str, index: int) -> Path:
        return self.replay_logs / shard_file_name(field, index)

    def sidecar(self, index: int) -> Path:
        return self.meta / f"meta.{index}.npz"

    def shard_files(self, index: int) -> list[Path]:
        """Returns the seven files of a shard. Its sidecar is the last."""
        return [*(self.shard_file(field, index) for field in SHARD_FIELDS), self.sidecar(index)]

    def policy(self, iteration: int) -> Path:
        return self.policies / f"policy.{iteration}.npz"

    def checkpoint(self, iteration: int) -> Path:
        return self.checkpoints / f"checkpoint.{iteration}.npz"

    @property
    def iteration_folders(self) -> tuple[Path, ...]:
        return self.replay_logs, self.meta, self.policies, self.checkpoints

    def iteration_files(self) -> list[tuple[int, Path]]:
        """Returns every shard file, sidecar, policy and checkpoint, with its iteration."""
        return [entry for folder in self.iteration_folders for entry in numbered_files(folder)]

    def missing_files(self, shards: Iterable[int]) -> list[Path]:
        """Returns the files of these shards that are missing.

        It lists each folder once instead of looking up every file, because `status` calls it for hundreds of runs.
        """
        logs, meta = (set(os.listdir(p)) if p.is_dir() else set() for p in (self.replay_logs, self.meta))
        missing = []
        for index in shards:
            names = (shard_file_name(field, index) for field in SHARD_FIELDS)
            missing += [self.replay_logs / name for name in names if name not in logs]
            if f"meta.{index}.npz" not in meta:
                missing.append(self.sidecar(index))
        return missing

    def looks_like_a_run(self) -> bool:
        """Returns whether batch_rl has written here, even if the manifest is gone."""
        return os.path.exists(self.manifest) or any(self.lock.glob("*.json")) or self.holds_saved_work()

    def holds_saved_work(self) -> bool:
        """Returns whether there is a spare manifest, sidecar, policy or checkpoint. Data from 2019 has none."""
        own = (self.meta, self.policies, self.checkpoints)
        return os.path.exists(self.spare_manifest) or any(map(numbered_files, own))

    @property
    def data_only(self) -> bool:
        """Whether the run has no folder of policies or checkpoints, as with imported data and compact exports."""
        return not (self.policies.exists() or self.checkpoints.exists())


def iteration_of(path: Path) -> int:
    """Returns the number in the name of a shard file, sidecar, policy or checkpoint."""
    return int(path.name.split(".")[-2])


def run_of(path: Path) -> RunFolder | None:
    """Returns the run to which the file `path` belongs, whether or not the file exists, or None."""
    own, above = RunFolder(path.parent), RunFolder(path.parent.parent)
    if path in (own.manifest, own.spare_manifest, own.config, own.metrics) and own.looks_like_a_run():
        return own
    return above if path.parent in above.iteration_folders and above.looks_like_a_run() else None
