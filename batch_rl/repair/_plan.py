"""A repair as a list of steps, so that it can be shown before anything is changed."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from batch_rl.errors import UserError
from batch_rl.repair._files import AsRenamed, replace_file
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.faults import by_cause
from batch_rl.storage.files import set_aside
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, manifest_text

RESUME = "To finish the repair, run the command that made the run again, on the same kind of machine."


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
        self.folder, self.view = folder, AsRenamed.of(folder)
        self.named, self.drop_lost, self.trust = named, drop_lost, trust
        self.steps: list[Step] = []
        self.unknown: list[str] = []
        self.lost: list[str] = []  # If there is any, the run is not whole until the user acts.
        self.notes: list[str] = []

    def add(self, found: str, action: str, apply: Callable[[], object]) -> None:
        self.steps.append(Step(found, action, apply))

    def cause(self, errors: Sequence[UserError]) -> str:
        return " ".join(by_cause(self.folder, errors, advice=False))

    def set_aside(self, paths: Iterable[Path]) -> Callable[[], object]:
        paths = list(paths)
        return lambda: [set_aside(self.folder, path) for path in paths if path.exists()]

    def write_manifest(self, manifest: Manifest) -> Callable[[], None]:
        def write() -> None:
            for path in (self.folder.manifest, *filter(Path.exists, [self.folder.spare_manifest])):
                replace_file(self.folder, path, manifest_text(manifest).encode())

        return write
