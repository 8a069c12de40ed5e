"""Writes and parses `index.json`, which lists a published dataset's runs and each file's size and checksum.

An index may come from anyone, so the parser checks every field.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from batch_rl.errors import UserError
from batch_rl.storage.layout import SHARD_FIELDS, shard_file_name
from batch_rl.storage.records import from_fields, parse_record, to_fields

INDEX = "index.json"
CARD = "README.md"
_FORMAT = "batch_rl compact 1"
_NAME = r"[\w=%+-][\w=%+,. ()@-]{0,199}"  # Of a folder. It cannot be "..", and is never hidden.
PLACE = re.compile(rf"\.|{_NAME}(/{_NAME}){{0,5}}")
_SHARD_FILES = "|".join(re.escape(shard_file_name(f, 0)).replace("0", r"\d{1,9}") for f in SHARD_FIELDS[1:])
# The names that an exported run's files may have. `pull` takes no other from an index or an archive.
RUN_FILE = re.compile(
    rf"manifest\.json|config\.gin|metrics\.jsonl|meta/meta\.\d{{1,9}}\.npz|replay_logs/({_SHARD_FILES})"
)
_ARCHIVE = re.compile(r"run\.[0-9a-f]{12}\.zip")

Count = Annotated[int, Meta(ge=0, lt=2**40)]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


@dataclass(frozen=True)
class File:
    name: str  # Inside its run's folder.
    size: Count
    sha256: Sha256

    def is_at(self, path: Path) -> bool:
        return path.is_file() and path.stat().st_size == self.size and sha256_of(path) == self.sha256


@dataclass(frozen=True)
class PublishedRun:
    place: str  # Its folder, relative to the index. It is "." in an export of one run.
    game: str
    seed: Count | None
    steps: Count
    frame_bytes: Count  # What its observation files take once they are rebuilt.
    manifest_sha256: Sha256
    files: tuple[File, ...]  # Its own files, or one zip archive of them.

    @property
    def download_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_packed(self) -> bool:
        return len(self.files) == 1 and bool(_ARCHIVE.fullmatch(self.files[0].name))


@dataclass(frozen=True)
class _Index:
    format: str
    runs: object = None  # These are parsed only once the format is known.


def sha256_of(data: bytes | Path) -> str:
    if isinstance(data, bytes):
        return hashlib.sha256(data).hexdigest()
    with data.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def index_text(runs: Sequence[PublishedRun]) -> str:
    """Returns the index as JSON, with one line for each run."""
    lines = ",\n".join(json.dumps(to_fields(run)) for run in runs)
    return f'{{"format": "{_FORMAT}", "runs": [\n{lines}\n]}}\n'


def is_web_page(start: bytes) -> bool:
    return start.lstrip()[:1] == b"<"


def parse_index(text: bytes, where: str) -> list[PublishedRun]:
    try:
        index = parse_record(text, _Index)
        if index.format != _FORMAT:
            raise UserError(
                f"{where} has the format {index.format[:40]!r}, and not '{_FORMAT}'. Upgrade batch_rl."
            )
        runs = from_fields(index.runs, list[PublishedRun])
        if len({run.place.casefold() for run in runs}) < len(runs) or not runs:
            raise ValueError("it must list at least one run, and each of them once")
        for run in runs:
            _check_names(run)
    except ValueError as error:
        reason = "it is a web page, such as a login or error page" if is_web_page(text) else str(error)[:200]
        raise UserError(
            f"{where} is not the index of a batch_rl export ({reason}). Check the address, which must be that of "
            "the folder that holds the files themselves."
        ) from None
    return runs


def _check_names(run: PublishedRun) -> None:
    if not PLACE.fullmatch(run.place):
        raise ValueError(f"the folder {run.place!r} could lead out of the destination")
    if run.is_packed:
        return
    names = [file.name for file in run.files]
    if wrong := [name for name in names if not RUN_FILE.fullmatch(name)]:
        raise ValueError(f"{wrong[0]!r} is not a file of a run")
    if len(set(names)) < len(names) or "manifest.json" not in names:
        raise ValueError(f"{run.place} must have a manifest, and each file once")
