"""Writes and parses `index.json`, which lists a published dataset's runs and each file's size and checksum.

An index may come from anyone, so the parser checks every field.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batch_rl.errors import UserError
from batch_rl.storage.layout import SHARD_FIELDS, shard_file_name

INDEX = "index.json"
CARD = "README.md"
MAX_INDEX_BYTES = 256 * 2**20
_FORMAT = "batch_rl compact 1"
_MAX_FILE_BYTES = 2**40
_NAME = r"[\w=%+-][\w=%+,. ()@-]{0,199}"  # Of a folder. It cannot be "..", and is never hidden.
_PLACE = re.compile(rf"\.|{_NAME}(/{_NAME}){{0,5}}")
_SHARD_FILES = "|".join(re.escape(shard_file_name(f, 0)).replace("0", r"\d{1,9}") for f in SHARD_FIELDS[1:])
_RUN_FILE = re.compile(
    rf"manifest\.json|config\.gin|metrics\.jsonl|meta/meta\.\d{{1,9}}\.npz|replay_logs/({_SHARD_FILES})"
)
_PACK = re.compile(r"run\.[0-9a-f]{12}\.zip")


@dataclass(frozen=True)
class File:
    name: str  # Inside its run's folder.
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path, name: str) -> "File":
        with path.open("rb") as file:
            return cls(name, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())

    def is_at(self, path: Path) -> bool:
        return path.is_file() and path.stat().st_size == self.size and File.of(path, self.name) == self


@dataclass(frozen=True)
class PublishedRun:
    place: str  # Its folder, relative to the index. It is "." in an export of one run.
    game: str
    seed: int | None
    steps: int
    frame_bytes: int  # What its observation files take once they are rebuilt.
    manifest_sha256: str
    files: tuple[File, ...]  # Its own files, or one zip archive of them.

    @property
    def download_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_packed(self) -> bool:
        return len(self.files) == 1 and bool(_PACK.fullmatch(self.files[0].name))


def is_run_file(name: str) -> bool:
    """Whether an exported run may have a file of this name. `pull` takes no other from an index or an archive."""
    return bool(_RUN_FILE.fullmatch(name))


def is_place(name: str) -> bool:
    return bool(_PLACE.fullmatch(name))


def index_text(runs: Sequence[PublishedRun]) -> str:
    """Returns the index as JSON, with one line for each run."""
    lines = ",\n".join(json.dumps(dataclasses.asdict(run)) for run in runs)
    return f'{{"format": "{_FORMAT}", "runs": [\n{lines}\n]}}\n'


def parse_index(text: bytes, where: str) -> list[PublishedRun]:
    try:
        index = json.loads(text)
        if (found := index["format"]) != _FORMAT:
            raise UserError(
                f"{where} has the format {str(found)[:40]!r}, and not '{_FORMAT}'. Upgrade batch_rl."
            )
        runs = [_parse_run(run) for run in index["runs"]]
        if len({run.place.casefold() for run in runs}) < len(runs) or not runs:
            raise ValueError("it must list at least one run, and each of them once")
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        reason = (
            "it is a web page, such as a login or error page"
            if text.lstrip()[:1] == b"<"
            else str(error)[:200]
        )
        raise UserError(
            f"{where} is not the index of a batch_rl export ({reason}). Check the address, which must be that of "
            "the folder that holds the files themselves."
        ) from None
    return runs


def _parse_run(fields: dict[str, Any]) -> PublishedRun:
    run = PublishedRun(**{**fields, "files": tuple(File(**file) for file in fields["files"])})
    if not is_place(run.place):
        raise ValueError(f"the folder {run.place!r} could lead out of the destination")
    names = [file.name for file in run.files]
    if not run.is_packed and (wrong := [name for name in names if not is_run_file(name)]):
        raise ValueError(f"{wrong[0]!r} is not a file of a run")
    if not run.is_packed and (len(set(names)) < len(names) or "manifest.json" not in names):
        raise ValueError(f"{run.place} must have a manifest, and each file once")
    counts = (
        run.steps,
        run.frame_bytes,
        0 if run.seed is None else run.seed,
        *(file.size for file in run.files),
    )
    if not all(type(count) is int and 0 <= count < _MAX_FILE_BYTES for count in counts):
        raise ValueError(f"a size or count of {run.place} is not a whole number below 2^40")
    checksums = (run.manifest_sha256, *(file.sha256 for file in run.files))
    if not isinstance(run.game, str) or not all(re.fullmatch("[0-9a-f]{64}", value) for value in checksums):
        raise ValueError(f"{run.place} needs a game, and a SHA-256 for each file")
    return run
