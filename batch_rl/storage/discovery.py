"""Finds the runs behind the paths that users give."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from batch_rl.console.address import shown_url
from batch_rl.errors import UserError
from batch_rl.storage.catalogue import catalogue_names, find_in_catalogue, is_catalogue
from batch_rl.storage.files import damaged
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Run, read_manifest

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

    It searches inside a run's folder for further runs only if `nested` is set. It passes over the catalogue, which
    lies below a clone's root but holds none of the user's runs.
    """
    folder = RunFolder(path)
    if folder.looks_like_a_run() or os.path.exists(folder.job_record):
        found, own = [folder], (*folder.iteration_folders, folder.set_aside)
        children = [child for child in subfolders(path) if child not in own] if nested and depth else []
    elif _in_2019_layout(path):
        return [folder]
    else:
        found, children = [], subfolders(path) if depth else []
    children = [child for child in children if not _is_export(child) and not is_catalogue(child)]
    inner = (run_folders(child, depth - 1, nested=nested) for child in children)
    return [*found, *itertools.chain(*inner)]


def _in_2019_layout(path: Path) -> bool:
    return any(next(path.glob(pattern), None) for pattern in _2019_PATTERNS)


def _is_export(path: Path) -> bool:
    """Returns whether `batch-rl export` wrote this folder in the 2019 layout, as a copy of some run's steps."""
    is_marked = os.path.isfile(path / EXPORT_FILE)
    return is_marked and _in_2019_layout(path) and not RunFolder(path).looks_like_a_run()


def named_folder(path: PathLike) -> Path:
    """Returns the absolute path of an existing folder, or else of the catalogue's dataset with this name.

    A run's `replay_logs` is taken to mean the run.
    """
    root = full_path(path)
    if not os.path.isdir(root):
        if shipped := find_in_catalogue(os.fspath(path)):
            return shipped
        raise UserError(f"{root} is not a folder." if os.path.exists(root) else f"{root} does not exist.")
    return root.parent if root.name == "replay_logs" else root


def refuse_hiding(source: PathLike, output: Path) -> None:
    """Refuses an output that would make a folder with the name of the catalogue's dataset that is being read."""
    if output.is_relative_to(folder := full_path(source)) and is_catalogue(named_folder(source).parent):
        raise UserError(
            f"A folder called {source} would hide the dataset of that name. "
            f"Write to another place, such as runs/{output.relative_to(folder.parent)}."
        )


def find_runs(paths: Paths, depth: int = SEARCH_DEPTH, *, with_data: bool = False) -> list[Run]:
    """Returns the runs under one or more paths, each once. `split_copies` tells their copies and backups apart.

    A path is a run folder, its `replay_logs`, a game's folder, a folder of games or a name in the catalogue. One that
    holds no run raises UserError. `with_data` counts only the runs that have a finished shard.
    """
    runs: dict[Path, Run] = {}
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        root = named_folder(path)
        found = [(folder, read_manifest(folder)) for folder in runs_under(root, depth)]
        if not found:
            raise UserError(
                f"{root} holds no run: no manifest.json is in it, or up to {depth} folders below.{_hidden(path)}"
            )
        if not (wanted := [run for run in found if run[1].shards or not with_data]):
            folder, manifest = found[0]
            why = "it is an offline training run" if manifest.offline else "no iteration has finished yet"
            raise UserError(f"{folder.root} holds no data: {why}.{_hidden(path)}")
        for run in wanted:
            runs.setdefault(run[0].root.resolve(), run)  # Two paths, or a link, may lead to one run.
    if not runs:
        raise UserError("No dataset was named. Give at least one run folder.")
    return list(runs.values())


def _hidden(path: PathLike) -> str:
    is_name = os.fspath(path) in catalogue_names()
    return f" The folder {path} hides batch_rl's dataset of that name. Rename it." if is_name else ""


def survey_runs(path: PathLike) -> list[RunFolder]:
    """Returns every run under `path`, including broken runs and runs inside others, for commands that check runs."""
    found = run_folders(named_folder(path), SURVEY_DEPTH, nested=True)
    runs = [run for run in found if run.looks_like_a_run() or run.job_record.exists()]
    # That raises, and says what is wrong.
    return runs or [folder for folder, _ in find_runs(path, SURVEY_DEPTH)]
