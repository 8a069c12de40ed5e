"""Finds the runs behind the paths that users give, and counts each once however many copies it has."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from batch_rl.console.address import shown_url
from batch_rl.errors import UserError
from batch_rl.storage.copies import find_copies
from batch_rl.storage.files import damaged
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, Run, read_manifest

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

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
            f"{shown_url(text)} is a URL, and batch_rl takes only local paths here. Use a local folder. To move data, "
            "see `batch-rl export` and `batch-rl pull`."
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


def find_runs(paths: Paths, depth: int = SEARCH_DEPTH) -> list[RunFolder]:
    """Returns the runs under one or more paths, without their copies and backups.

    A path is a run folder, its `replay_logs`, a game's folder or a folder of games. One that holds no run raises
    UserError.
    """
    return [folder for folder, _ in find_runs_and_copies(paths, depth)[0]]


def find_runs_and_copies(
    paths: Paths, depth: int = SEARCH_DEPTH
) -> tuple[list[Run], dict[RunFolder, RunFolder]]:
    """Returns the runs that `find_runs` gives, with their manifests, and the run that each copy is a copy of."""
    folders = _each_once(folder for path in _each_path(paths) for folder in _runs_at(path, depth))
    runs = [(folder, read_manifest(folder)) for folder in folders]
    copies = find_copies(runs)
    return [run for run in runs if run[0] not in copies], copies


def find_data(paths: Paths) -> list[Run]:
    """Returns the runs under `paths` that have a finished shard, copies included. Each path must hold one."""
    runs: dict[RunFolder, Manifest] = {}
    for path in _each_path(paths):
        found = {folder: read_manifest(folder) for folder in _runs_at(path, SEARCH_DEPTH)}
        if not any(manifest.shards for manifest in found.values()):
            folder, manifest = next(iter(found.items()))
            why = "it is an offline training run" if manifest.offline else "no iteration has finished yet"
            raise UserError(f"{folder.root} holds no data: {why}.")
        runs |= found
    if not runs:
        raise UserError("No dataset was named. Give at least one run folder.")
    return [(folder, runs[folder]) for folder in _each_once(runs) if runs[folder].shards]


def _each_path(paths: Paths) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _runs_at(path: PathLike, depth: int) -> list[RunFolder]:
    root = named_folder(path)
    if runs := runs_under(root, depth):
        return runs
    raise UserError(f"{root} holds no run: there is no manifest.json in it, or up to {depth} folders below.")


def _each_once(folders: Iterable[RunFolder]) -> list[RunFolder]:
    """Drops the folders that were already reached, by the same path or through a link."""
    by_place: dict[Path, RunFolder] = {}
    for folder in folders:
        by_place.setdefault(folder.root.resolve(), folder)
    return list(by_place.values())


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
