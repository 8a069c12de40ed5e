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
class RunFolder:
    """The paths of one run."""

    root: Path

    @property
    def manifest(self) -> Path:
        return self.root / "manifest.json"

    @property
    def spare_manifest(self) -> Path:
        """A second copy of the manifest, kept by datasets that have no checkpoints to hold one."""
        return self.root / ".manifest.spare"

    @property
    def config(self) -> Path:
        return self.root / "config.gin"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def replay_logs(self) -> Path:
        return self.root / "replay_logs"

    @property
    def meta(self) -> Path:
        return self.root / "meta"

    @property
    def policies(self) -> Path:
        return self.root / "policies"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def evaluations(self) -> Path:
        """`batch-rl evaluate` keeps its results here. Only reports read them."""
        return self.root / "evaluations"

    @property
    def unfinished(self) -> Path:
        """An interrupted `batch_rl.collect` keeps the episodes under way here, for the next call to finish."""
        return self.root / ".unfinished.npz"

    @property
    def job_record(self) -> Path:
        """The launcher's record of this run's job. It may exist before the run starts."""
        return self.root / ".job.json"

    @property
    def redo_permit(self) -> Path:
        """`batch-rl repair` writes this to let a resume play many finished iterations again."""
        return self.root / "redo.txt"

    @property
    def given_up(self) -> Path:
        """`batch-rl repair --drop_lost` lists lost policies here, so that `verify` stops asking for them."""
        return self.root / "lost.txt"

    @property
    def set_aside(self) -> Path:
        """Files that were in the way go here, and are never deleted."""
        return self.root / "set_aside"

    @property
    def lock(self) -> Path:
        return self.root / ".lock"

    @property
    def staging(self) -> Path:
        """Files are written here and renamed into place, so the other folders hold only whole files."""
        return self.root / ".staging"

    @property
    def downloads(self) -> Path:
        """`batch-rl pull` keeps unfinished downloads here, so that the next pull can go on with them."""
        return self.root / ".downloads"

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
            missing += [
                self.shard_file(f, index) for f in SHARD_FIELDS if shard_file_name(f, index) not in logs
            ]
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
