"""Finds the runs behind the paths that users give."""

import os
import shlex
from pathlib import Path

from batch_rl.dataset._layout import RunFolder
from batch_rl.errors import UserError

PathLike = str | os.PathLike[str]

_2019_PATTERNS = (
    "$store$_action_ckpt.*.gz",
    "replay_logs/$store$_action_ckpt.*.gz",
    "action.gz",
    "[0-9]*/action.gz",
)


def full_path(path: PathLike) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))


def subfolders(path: Path) -> list[Path]:
    """The visible folders in `path`, with numbers in numeric order."""
    try:
        folders = [child for child in path.iterdir() if child.is_dir() and not child.name.startswith(".")]
    except OSError:
        return []
    return sorted(folders, key=lambda p: (0, int(p.name), "") if p.name.isdecimal() else (1, 0, p.name))


def runs_under(path: Path, depth: int) -> list[RunFolder]:
    """The runs at `path` or up to `depth` folders below it."""
    if os.path.isfile(RunFolder(path).manifest):
        return [RunFolder(path)]
    return [run for child in subfolders(path) for run in runs_under(child, depth - 1)] if depth else []


def find_runs(path: PathLike, depth: int = 2) -> list[RunFolder]:
    """The runs at a run folder, its `replay_logs`, a game's folder or a root of games. Never empty."""
    root = full_path(path)
    if not root.is_dir():
        raise UserError(f"{root} is not a folder." if root.exists() else f"{root} does not exist.")
    if root.name == "replay_logs":
        root = root.parent
    if runs := runs_under(root, depth):
        return runs
    for folder in (root, *subfolders(root)):
        if any(next(folder.glob(pattern), None) for pattern in _2019_PATTERNS):
            if RunFolder(folder).meta.is_dir():
                raise UserError(f"{RunFolder(folder).manifest} is missing. Restore it from a copy.")
            raise UserError(
                f"{folder} holds data in the 2019 layout. Convert it first:\n"
                f"  batch-rl import {shlex.quote(str(folder))} NEW_FOLDER"
            )
    raise UserError(f"{root} holds no run: there is no manifest.json in it or in the folders below it.")


def find_run(path: PathLike) -> RunFolder:
    """The one run at `path`."""
    runs = find_runs(path)
    if len(runs) > 1:
        raise UserError(f"{full_path(path)} holds {len(runs)} runs. Name one, such as {runs[0].root}.")
    return runs[0]
