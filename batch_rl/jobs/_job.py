"""A job, and the record that the launcher keeps of it in its run folder."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from batch_rl.storage.files import output_file
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import is_copy, place_of
from batch_rl.storage.records import parse_record, to_fields

_MAX_RECORD_BYTES = 2**20


@dataclass(frozen=True)
class Job:
    """One run of a launch. It reaches a Slurm node as JSON, so its paths are strings."""

    name: str  # Such as "Breakout/1".
    path: str  # Of its run folder.
    command: tuple[str, ...]  # The ordinary training command, on the launch's frozen config.
    iterations: int
    training_steps: int
    finished: bool = False
    cores: int | None = None  # The number it has run on so far, kept because exact results depend on it.
    code: str = ""  # The file with the launch's frozen copy of the user's modules, if there are any.
    by_hand: tuple[str, ...] = ()  # The command as a user would type it, on the files as they named them.
    # The runs that it will take whole, each with its number of shards at the launch.
    data: tuple[tuple[str, int], ...] = ()

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.path))

    @property
    def log(self) -> Path:
        return self.folder.root / "log.txt"

    def mark_launched(self) -> None:
        record = JobRecord(self.iterations, time.time(), cores=read_record(self.folder).cores)
        _write_record(self.folder, record)

    def mark_failed(self, reason: str) -> None:
        update_record(self.folder, error=reason, error_time=time.time())


class JobRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the launcher notes about a run, in `.job.json`. Times are Unix times."""

    iterations: int | None = None  # How many the latest launch asked for.
    launch_time: float = 0
    cores: int | None = None
    slurm_job: str | None = None
    idle_timeouts: int = 0  # How many times in a row that Slurm job has timed out without progress.
    error: str | None = None
    error_time: float = 0
    place: tuple[str, int] | None = None  # Tells the folder from a copy of it.
    damage: str = ""  # Why the file could not be read. This is never stored.


def read_record(folder: RunFolder) -> JobRecord:
    """Reads the launcher's record of a run. It is empty if there is none, and has only `damage` if it is damaged."""
    path = folder.job_record
    try:
        if not path.is_file():
            return JobRecord()
        if path.stat().st_size > _MAX_RECORD_BYTES:
            raise ValueError(f"larger than the limit of {_MAX_RECORD_BYTES >> 20} MB")
        record = parse_record(path.read_bytes(), JobRecord)
        if is_copy(folder.root, record.place):  # Its Slurm job writes to the original folder.
            return msgspec.structs.replace(record, slurm_job=None)
        return record
    except OSError:
        return JobRecord()
    except ValueError as error:
        return JobRecord(damage=f"{path.name} is damaged ({error}). It holds no results, so delete it.")


def update_record(folder: RunFolder, **changes: object) -> None:
    _write_record(folder, msgspec.structs.replace(read_record(folder), damage="", **changes))


def _write_record(folder: RunFolder, record: JobRecord) -> None:
    with output_file(folder.job_record) as temporary:
        temporary.write_text(json.dumps(to_fields(record) | {"place": place_of(folder.root)}))
