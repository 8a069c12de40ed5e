"""A job, and the record that the launcher keeps of it in its run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, Unpack, cast, get_type_hints

from batch_rl.storage.files import output_file
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import is_copy, place_of

_MAX_RECORD_BYTES = 2**20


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
    # The runs that it will take whole, each with its number of shards at the launch.
    data: tuple[tuple[RunFolder, int], ...] = ()

    @property
    def log(self) -> Path:
        return self.folder.root / "log.txt"


class JobRecord(TypedDict, total=False):
    """What the launcher notes about a run, in `.job.json`. Times are Unix times."""

    iterations: int
    launch_time: float
    cores: int
    slurm_job: str | None
    error: str | None
    error_time: float
    damage: str  # Why the file could not be read. This is never stored.


_TYPES = {name: int | float if kind is float else kind for name, kind in get_type_hints(JobRecord).items()}


def read_record(folder: RunFolder) -> JobRecord:
    """Reads the launcher's record of a run. It is empty if there is none, and has only `damage` if it is damaged."""
    path = folder.job_record
    try:
        if not path.is_file():
            return {}
        if path.stat().st_size > _MAX_RECORD_BYTES:
            raise ValueError(f"larger than the limit of {_MAX_RECORD_BYTES >> 20} MB")
        fields = dict(json.loads(path.read_bytes()))
        if wrong := [
            name for name in _TYPES if name in fields and not isinstance(fields[name], _TYPES[name])
        ]:
            raise ValueError(f"its {wrong[0]} is of the wrong type")
        if is_copy(folder.root, fields.get("place")):
            fields.pop("slurm_job", None)  # That job writes to the original folder, not to this copy.
    except OSError:
        return {}
    except (ValueError, TypeError, RecursionError) as error:
        cause = "nested deeper than the parser's limit" if isinstance(error, RecursionError) else error
        return {"damage": f"{path.name} is damaged ({cause}). It holds no results, so you can delete it."}
    return cast(JobRecord, {name: fields[name] for name in _TYPES if name in fields})


def update_record(folder: RunFolder, **fields: Unpack[JobRecord]) -> None:
    record = read_record(folder)
    record.pop("damage", None)
    with output_file(folder.job_record) as temporary:
        temporary.write_text(json.dumps({**record, **fields, "place": place_of(folder.root)}))
