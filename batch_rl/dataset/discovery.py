"""Finds the runs behind the paths that users give."""

import os
import shlex
from pathlib import Path

from batch_rl.dataset.layout import RunFolder
from batch_rl.errors import UserError

PathLike = str | os.PathLike[str]

SEARCH_DEPTH = 3  # As in runs/AGENT/GAME/SEED.
_2019_PATTERNS = (
    "$store$_action_ckpt.*.gz",
    "replay_logs/$store$_action_ckpt.*.gz",
    "action.gz",
    "[0-9]*/action.gz",
)


def full_path(path: PathLike) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def subfolders(path: Path) -> list[Path]:
    """The visible folders in `path`, with numbers in numeric order."""
    try:
        folders = [child for child in path.iterdir() if child.is_dir() and not child.name.startswith(".")]
    except OSError:
        return []
    return sorted(folders, key=lambda p: (0, int(p.name), "") if p.name.isdecimal() else (1, 0, p.name))


def runs_under(path: Path, depth: int) -> list[RunFolder]:
    """The runs at `path` or up to `depth` folders below it. Data with no manifest is an error, never skipped."""
    folder = RunFolder(path)
    if os.path.isfile(folder.manifest):
        return [folder]
    if any(next(path.glob(pattern), None) for pattern in _2019_PATTERNS):
        if folder.meta.is_dir():
            raise UserError(f"{folder.manifest} is missing. Restore it from a copy.")
        raise UserError(
            f"{path} holds data in the 2019 layout. Move it away from the runs, or convert it:\n"
            f"  batch-rl import {shlex.quote(str(path))} NEW_FOLDER"
        )
    return [run for child in subfolders(path) for run in runs_under(child, depth - 1)] if depth else []


def named_folder(path: PathLike) -> Path:
    """The folder that a user means: a run's `replay_logs` stands for the run."""
    root = full_path(path)
    if not os.path.isdir(root):
        raise UserError(f"{root} is not a folder." if os.path.exists(root) else f"{root} does not exist.")
    return root.parent if root.name == "replay_logs" else root


def find_runs(path: PathLike) -> list[RunFolder]:
    """The runs at a run folder, its `replay_logs`, a game's folder or a root of games. Never empty."""
    root = named_folder(path)
    if runs := runs_under(root, SEARCH_DEPTH):
        return runs
    raise UserError(
        f"{root} holds no run: there is no manifest.json in it, or up to {SEARCH_DEPTH} folders below."
    )


def find_run(path: PathLike) -> RunFolder:
    """The one run at `path`."""
    runs = find_runs(path)
    if len(runs) > 1:
        raise UserError(f"{full_path(path)} holds {len(runs)} runs. Name one, such as {runs[0].root}.")
    return runs[0]
