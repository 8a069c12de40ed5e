"""Finds the runs behind the paths that users give."""

import itertools
import os
import re
import shlex
from pathlib import Path

from batch_rl.dataset.files import damaged
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import read_manifest
from batch_rl.errors import UserError

PathLike = str | os.PathLike[str]

SEARCH_DEPTH = 3  # As in runs/AGENT/GAME/SEED.
SURVEY_DEPTH = 6  # `survey_runs` looks deeper, because it should miss no run.
EXPORT_FILE = "environment.json"  # Written into our exports, whose settings may not be 2019's.
_2019_PATTERNS = (
    "$store$_action_ckpt.*.gz",
    "replay_logs/$store$_action_ckpt.*.gz",
    "action.gz",
    "action_[0-9]*.gz",
    "[0-9]*/action.gz",
)


def full_path(path: PathLike) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text := os.fspath(path)):  # `Path` drops a URL's second slash.
        raise UserError(
            f"{text} is a URL, and batch_rl takes only local paths here. Use a local folder. To move data, see "
            "`batch-rl export` and `batch-rl pull`."
        )
    return Path(os.path.abspath(os.path.expanduser(path)))


def subfolders(path: Path) -> list[Path]:
    """Returns the visible folders in `path`, with numbers in numeric order."""
    try:
        folders = [child for child in path.iterdir() if child.is_dir() and not child.name.startswith(".")]
    except OSError:
        return []
    return sorted(folders, key=lambda p: (0, int(p.name), "") if p.name.isdecimal() else (1, 0, p.name))


def runs_under(path: Path, depth: int) -> list[RunFolder]:
    """Returns the runs at `path` or up to `depth` folders below it. Data with no manifest raises UserError."""
    runs = []
    for folder in run_folders(path, depth):
        if os.path.isfile(folder.manifest):
            runs.append(folder)
        elif folder.holds_saved_work():
            raise damaged(folder.manifest, FileNotFoundError())
        elif _in_2019_layout(folder.root):
            raise UserError(
                f"{folder.root} holds data in the 2019 layout. Move it away from the runs, or convert it:\n"
                f"  batch-rl import {shlex.quote(str(folder.root))} NEW_FOLDER"
            )
    return runs


def run_folders(path: Path, depth: int, *, nested: bool = False) -> list[RunFolder]:
    """Returns the folders that hold a run or data in the 2019 layout, whether or not they are intact.

    It searches inside a run's folder for further runs only if `nested` is set.
    """
    folder = RunFolder(path)
    if folder.looks_like_a_run() or os.path.exists(folder.job_record):
        found, own = [folder], (*folder.iteration_folders, folder.set_aside)
        children = [child for child in subfolders(path) if child not in own] if nested and depth else []
    elif _in_2019_layout(path):
        return [folder]
    else:
        found, children = [], subfolders(path) if depth else []
    inner = (run_folders(child, depth - 1, nested=nested) for child in children if not _is_export(child))
    return [*found, *itertools.chain(*inner)]


def _in_2019_layout(path: Path) -> bool:
    return any(next(path.glob(pattern), None) for pattern in _2019_PATTERNS)


def _is_export(path: Path) -> bool:
    """Returns whether `batch-rl export` wrote this folder in the 2019 layout, as a copy of some run's steps."""
    return (
        os.path.isfile(path / EXPORT_FILE)
        and _in_2019_layout(path)
        and not RunFolder(path).looks_like_a_run()
    )


def named_folder(path: PathLike) -> Path:
    """Returns the absolute path of an existing folder. A run's `replay_logs` is taken to mean the run."""
    root = full_path(path)
    if not os.path.isdir(root):
        raise UserError(f"{root} is not a folder." if os.path.exists(root) else f"{root} does not exist.")
    return root.parent if root.name == "replay_logs" else root


def find_runs(path: PathLike, depth: int = SEARCH_DEPTH) -> list[RunFolder]:
    """Returns the runs in a run folder, its `replay_logs`, a game's folder or a folder of games.

    It raises UserError if there are none.
    """
    root = named_folder(path)
    if runs := runs_under(root, depth):
        return _without_compact_copies(runs)
    raise UserError(f"{root} holds no run: there is no manifest.json in it, or up to {depth} folders below.")


def _without_compact_copies(runs: list[RunFolder]) -> list[RunFolder]:
    """Drops each compact export whose source is also among `runs`, since its steps would be counted twice."""
    copies = [run for run in runs if run.data_only and run.config.exists()]
    if len(copies) in (0, len(runs)):
        return runs
    first_shards = {run: [info.checksums for info in read_manifest(run).shards[:1]] for run in runs}
    originals = [first_shards[run] for run in runs if run not in copies and first_shards[run]]
    return [run for run in runs if run not in copies or first_shards[run] not in originals]


def survey_runs(path: PathLike) -> list[RunFolder]:
    """Returns every run under `path`, including broken runs and runs inside others, for commands that check runs."""
    root = named_folder(path)
    found = run_folders(root, SURVEY_DEPTH, nested=True)
    if runs := [run for run in found if run.looks_like_a_run() or run.job_record.exists()]:
        return runs
    return find_runs(root)  # This raises an error that says what is wrong with the folder.


def find_run(path: PathLike) -> RunFolder:
    """Returns the run at `path`, and raises UserError unless there is exactly one."""
    runs = find_runs(path)
    if len(runs) > 1:
        raise UserError(f"{full_path(path)} holds {len(runs)} runs. Name one, such as {runs[0].root}.")
    return runs[0]
