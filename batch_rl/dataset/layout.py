"""Where each file of a run folder lives."""

import re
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

    def policy(self, iteration: int) -> Path:
        return self.policies / f"policy.{iteration}.npz"

    def checkpoint(self, iteration: int) -> Path:
        return self.checkpoints / f"checkpoint.{iteration}.npz"

    def iteration_files(self) -> list[tuple[int, Path]]:
        """Every shard file, sidecar, policy and checkpoint, with its iteration."""
        folders = (self.replay_logs, self.meta, self.policies, self.checkpoints)
        return [entry for folder in folders for entry in numbered_files(folder)]
