"""A repair as a list of steps, so that it can be shown before anything is changed."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from batch_rl.errors import UserError
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.faults import by_cause, lookalikes
from batch_rl.storage.files import atomic_write, command_for, install, set_aside
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, manifest_text

RESUME = "To finish the repair, run the command that made the run again, on the same kind of machine."

_Argument = TypeVar("_Argument")


@dataclasses.dataclass(frozen=True)
class _AsRenamed(RunFolder):
    """A view of a run in which each missing shard file is replaced by a file with nearly its name, if any.

    Many tools alter the `$` in the names. This view lets such files be checked before they are renamed.
    """

    others: Mapping[Path, Path] = dataclasses.field(hash=False)

    def shard_file(self, field: str, index: int) -> Path:
        path = super().shard_file(field, index)
        return self.others.get(path, path)


class Step(NamedTuple):
    found: str
    action: str
    apply: Callable[[], object]


class Plan:
    """Holds the `steps` of a repair in order, and what the user must be told besides.

    `unknown` lists facts that the run's files cannot supply. `lost` lists data that cannot be mended, and `notes`
    has any other advice.
    """

    manifest: Manifest  # As it will be after the steps so far.
    trained: bool  # Whether the run is meant to be able to resume.

    def __init__(self, folder: RunFolder, named: PathLike, *, drop_lost: bool, trust: bool):
        self.folder, self.view = folder, _AsRenamed(folder.root, lookalikes(folder))
        self.named, self.drop_lost, self.trust = named, drop_lost, trust
        self.drop_command = command_for("repair", folder, "--drop_lost")
        self.steps: list[Step] = []
        self.unknown: list[str] = []
        self.lost: list[str] = []  # If there is any, the run is not whole until the user acts.
        self.notes: list[str] = []

    def add(self, found: str, action: str, apply: Callable[[_Argument], object], argument: _Argument) -> None:
        """Adds the step `apply(argument)`. It is usually one of the last three methods, which act at once."""
        self.steps.append(Step(found, action, functools.partial(apply, argument)))

    def cause(self, errors: Sequence[UserError]) -> str:
        return " ".join(by_cause(self.folder, errors, advice=False))

    def set_aside(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.exists, paths):
            set_aside(self.folder, path)

    def write(self, files: Mapping[Path, bytes]) -> None:
        """Writes each file, and then sets aside whatever had its name. So a full disk leaves that in its place."""
        for path, data in files.items():
            scratch = self.folder.staging / path.name
            with atomic_write(self.folder, scratch) as file:
                file.write(data)
            install(self.folder, scratch, path)

    def write_manifest(self, manifest: Manifest) -> None:
        paths = self.folder.manifest, *filter(Path.exists, [self.folder.spare_manifest])
        self.write(dict.fromkeys(paths, manifest_text(manifest).encode()))
