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
    """Dopamine's name for one array of a shard."""
    prefix = "$store$_" if field in ROW_FIELDS else ""
    return f"{prefix}{field}_ckpt.{index}.gz"


def numbered_files(folder: Path) -> list[tuple[int, Path]]:
    """The per-iteration files in `folder` with their iterations, oldest first."""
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
        """A second copy, in datasets that have no checkpoints to hold one."""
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
    def job_record(self) -> Path:
        """What the launcher knows of the run. It may be there before the run starts."""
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

    def shard_file(self, field: str, index: int) -> Path:
        return self.replay_logs / shard_file_name(field, index)

    def sidecar(self, index: int) -> Path:
        return self.meta / f"meta.{index}.npz"

    def shard_files(self, index: int) -> list[Path]:
        """The seven files of a shard. Its sidecar is the last."""
        return [*(self.shard_file(field, index) for field in SHARD_FIELDS), self.sidecar(index)]

    def policy(self, iteration: int) -> Path:
        return self.policies / f"policy.{iteration}.npz"

    def checkpoint(self, iteration: int) -> Path:
        return self.checkpoints / f"checkpoint.{iteration}.npz"

    @property
    def iteration_folders(self) -> tuple[Path, ...]:
        return self.replay_logs, self.meta, self.policies, self.checkpoints

    def iteration_files(self) -> list[tuple[int, Path]]:
        """Every shard file, sidecar, policy and checkpoint, with its iteration."""
        return [entry for folder in self.iteration_folders for entry in numbered_files(folder)]

    def missing_files(self, shards: Iterable[int]) -> list[Path]:
        """The files of these shards that are not there. It is quick: `status` asks it of hundreds of runs."""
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
        """Whether batch_rl has written here, even if the manifest is gone."""
        return os.path.exists(self.manifest) or any(self.lock.glob("*.json")) or self.holds_saved_work()

    def holds_saved_work(self) -> bool:
        """Whether it has a spare manifest, a sidecar, a policy or a checkpoint. Data of 2019 has none of them."""
        own = (self.meta, self.policies, self.checkpoints)
        return os.path.exists(self.spare_manifest) or any(map(numbered_files, own))

    @property
    def data_only(self) -> bool:
        """Whether it has no trace of an agent, as imported data and compact exports do not."""
        return not (self.policies.exists() or self.checkpoints.exists())


def iteration_of(path: Path) -> int:
    """The number in the name of a shard file, sidecar, policy or checkpoint."""
    return int(path.name.split(".")[-2])


def run_of(path: Path) -> RunFolder | None:
    """The run that has, or should have, `path` as one of its own files."""
    own, above = RunFolder(path.parent), RunFolder(path.parent.parent)
    if path in (own.manifest, own.spare_manifest, own.config, own.metrics) and own.looks_like_a_run():
        return own
    return above if path.parent in above.iteration_folders and above.looks_like_a_run() else None
