"""A job, and the record that the launcher keeps of it in its run folder."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batch_rl.dataset.files import output_file
from batch_rl.dataset.layout import RunFolder

_RECORD = ".job.json"


@dataclass(frozen=True)
class Job:
    name: str  # "Breakout/1"
    folder: RunFolder
    command: tuple[str, ...]  # The ordinary training command.
    iterations: int
    training_steps: int
    finished: bool
    cores: int | None  # How many it has run on so far. Its bytes depend on that.

    @property
    def log(self) -> Path:
        return self.folder.root / "log.txt"


def has_record(path: Path) -> bool:
    return os.path.isfile(path / _RECORD)


def read_record(folder: RunFolder) -> dict[str, Any]:
    """May hold `iterations`, `cores`, `slurm_job`, and an `error` with its `error_time`."""
    try:
        return dict(json.loads((folder.root / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def update_record(folder: RunFolder, **fields: Any) -> None:
    with output_file(folder.root / _RECORD) as temporary:
        temporary.write_text(json.dumps({**read_record(folder), **fields}))
