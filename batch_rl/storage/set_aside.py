"""Moves damaged or unfinished files into the run's `set_aside` folder, so that replacing them deletes nothing."""

import filecmp
import itertools
from pathlib import Path

from batch_rl.console.output import say
from batch_rl.storage.files import move_file
from batch_rl.storage.layout import RunFolder


def set_aside(folder: RunFolder, path: Path) -> Path:
    """Moves a file to `set_aside/N/`, under its path in the run. N counts up until that place is free."""
    places = (folder.set_aside / str(number) / path.relative_to(folder.root) for number in itertools.count(1))
    target = next(place for place in places if not place.exists())
    move_file(path, target)
    return target


def install(folder: RunFolder, new: Path, path: Path) -> Path | None:
    """Moves `new` to `path`. If a different file was there, sets that file aside and returns its new path."""
    if path.exists() and filecmp.cmp(new, path, shallow=False):
        new.unlink()
        return None
    old = set_aside(folder, path) if path.exists() else None
    move_file(new, path)
    return old


def install_and_tell(folder: RunFolder, new: Path, path: Path) -> None:
    if old := install(folder, new, path):
        say(f"Note: A damaged or unfinished file was in the way. It is now {old}")
