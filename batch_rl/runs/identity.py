"""Checks whether a folder is free for a new run, holds the run that was asked for, or holds something else."""

import os
from collections.abc import Mapping
from typing import Any

from batch_rl.errors import UserError
from batch_rl.runs.experiment import experiment_settings
from batch_rl.runs.survey import read_finished
from batch_rl.storage.discovery import SEARCH_DEPTH, PathLike, full_path, runs_under
from batch_rl.storage.faults import unlisted_error
from batch_rl.storage.files import damaged
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, differences
from batch_rl.storage.records import to_fields


def run_folder(base_dir: PathLike | None) -> RunFolder:
    """Returns the run folder at `base_dir`, once it is known to be writable. Nothing is created."""
    if not base_dir:
        raise UserError("--base_dir is missing. Name the run's folder, such as --base_dir=data/Breakout/1.")
    root = full_path(base_dir)
    existing = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise UserError(f"base_dir cannot be {root}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"base_dir cannot be {root}: {existing} is read-only. Choose another folder.")
    return RunFolder(root)


def finished_so_far(folder: RunFolder) -> Manifest | None:
    """Returns the manifest of the folder's run, or None if no iteration has finished there.

    It raises a UserError if the folder holds files that a new or resumed run could not account for.
    """
    if folder.manifest.exists():
        found = read_finished(folder)
        if error := unlisted_error(folder, found.iterations):
            raise error
        return found if found.iterations else None
    if taken := [path for path in folder.iteration_folders if path.is_dir() and any(path.iterdir())]:
        if folder.looks_like_a_run():
            raise damaged(folder.manifest, FileNotFoundError())
        raise UserError(f"{taken[0]} holds files, but {folder.manifest} is missing. Use another base_dir.")
    if folder.config.exists() and not folder.looks_like_a_run():
        raise UserError(f"A new run would overwrite {folder.config}. Move it, or use another base_dir.")
    if inner := [run for run in runs_under(folder.root, SEARCH_DEPTH) if run != folder]:
        raise UserError(f"{folder.root} holds other runs, such as {inner[0].root}. Give this one its own.")
    return None


def existing_run(folder: RunFolder, wanted: Manifest, defaults: Mapping[str, str]) -> Manifest | None:
    """Returns the manifest of the run to resume, or None for a new run. Refuses a run with other settings.

    `defaults` holds the default values of the user's own gin configurables. They stand in for any setting that the
    run did not record.
    """
    if not (found := finished_so_far(folder)):
        return None
    if not found.settings or found.offline != wanted.offline:
        raise UserError(f"{folder.root} holds another kind of run. Use another base_dir.")
    old, new = _identity(found), _identity(wanted)
    if changed := differences({**defaults, **old}, new):
        moved = [name for name, value in defaults.items() if new[name] == value != old.get(name, value)]
        hint = f" If its default has changed, bind {moved[0]} = {old[moved[0]]}." if moved else ""
        raise UserError(
            f"{folder.root} holds a run with other settings ({'; '.join(changed[:4])}). "
            f"To resume it as it began, use --gin_files={folder.config}. For a new run, use another base_dir.{hint}"
        )
    return found


def _identity(manifest: Manifest) -> dict[str, Any]:
    spec, settings = manifest.environment, experiment_settings(manifest)
    if settings.get("Runner.behaviour_policy", "None") != "None":
        settings["Runner.behaviour_policy"] = "a policy"  # It may move. The trainer compares its weights.
    environment = {"game": spec.game, "sticky_actions": spec.sticky_probability > 0, **to_fields(spec)}
    if spec.kind == "gym":  # These follow from the id.
        del environment["sticky_actions"], environment["sticky_probability"], environment["frame_skip"]
    return {**environment, **settings}
