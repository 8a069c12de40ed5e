"""A job, and the record that the launcher keeps of it in its run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batch_rl.dataset.files import output_file
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.lock import is_copy, place_of


@dataclass(frozen=True)
class Job:
    name: str  # Such as "Breakout/1".
    folder: RunFolder
    command: tuple[str, ...]  # The ordinary training command, on the launch's frozen config.
    iterations: int
    training_steps: int
    finished: bool
    cores: int | None  # The number it has run on so far, kept because exact results depend on it.
    environment: tuple[tuple[str, str], ...] = ()  # Variables to set for it.
    by_hand: tuple[str, ...] = ()  # The command as a user would type it, on the files as they named them.

    @property
    def log(self) -> Path:
        return self.folder.root / "log.txt"


def read_record(folder: RunFolder) -> dict[str, Any]:
    """Reads the launcher's record of a run, or returns an empty dict if there is none.

    It may hold `iterations`, `launch_time`, `cores`, `slurm_job`, and an `error` with its `error_time`.
    """
    try:
        record = dict(json.loads(folder.job_record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    if is_copy(folder.root, record.pop("place", None)):
        record.pop("slurm_job", None)  # That job writes to the original folder, not to this copy.
    return record


def update_record(folder: RunFolder, **fields: Any) -> None:
    with output_file(folder.job_record) as temporary:
        temporary.write_text(json.dumps({**read_record(folder), **fields, "place": place_of(folder.root)}))
