"""A run folder as a sequence of commits: how a run starts, resumes and saves an iteration."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from batch_rl.dataset.discovery import SEARCH_DEPTH, PathLike, full_path, runs_under
from batch_rl.dataset.files import atomic_write, damaged
from batch_rl.dataset.layout import RunFolder, numbered_files
from batch_rl.dataset.lock import RunLock
from batch_rl.dataset.manifest import Manifest, differences, read_manifest, write_manifest
from batch_rl.errors import UserError
from batch_rl.runs.saved import Saved, load, save
from batch_rl.system.arrays import Array

# These may change when a run is resumed, since they change nothing that is logged or learned. A change of
# compute path changes rounding, and is reported with the other changes of platform. The environment is
# compared as built, not as bound.
_FREE_SETTINGS = (
    "Runner.num_iterations",
    "Runner.evaluation_steps",
    "Runner.max_steps_per_episode",
    "Runner.num_eval_envs",
    "Runner.eval_noop_max",
    "Runner.policy_period",
    "Runner.compute_path",
    "Runner.num_workers",
    "Runner.concurrent_evaluation",
    "Agent.epsilon_eval",
    "OfflineData.preload",
    "Environment.",
)


def run_folder(base_dir: PathLike | None) -> RunFolder:
    """Refuses a folder that cannot be written, before anything else is done."""
    if not base_dir:
        raise UserError("--base_dir is missing. Name the run's folder, such as --base_dir=data/Breakout/1.")
    root = full_path(base_dir)
    existing = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise UserError(f"base_dir cannot be {root}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"base_dir cannot be {root}: {existing} is read-only. Choose another folder.")
    return RunFolder(root)


def existing_run(folder: RunFolder, wanted: Manifest) -> Manifest | None:
    """The manifest of the run to resume, or None for a new one. Refuses to mix two experiments."""
    if not folder.manifest.exists():
        others = (folder.replay_logs, folder.meta, folder.policies, folder.checkpoints)
        if taken := [path for path in others if path.is_dir() and any(path.iterdir())]:
            raise UserError(
                f"{taken[0]} holds files, but {folder.manifest} is missing. Restore it, or start elsewhere."
            )
        if folder.config.exists():
            raise UserError(
                f"A new run would overwrite {folder.config}. Move that file, or use another base_dir."
            )
        if inner := runs_under(folder.root, SEARCH_DEPTH):
            raise UserError(
                f"{folder.root} holds other runs, such as {inner[0].root}. Use a folder for this one alone."
            )
        return None
    found = read_manifest(folder)
    if found.iterations and (not found.settings or (found.source is None) != (wanted.source is None)):
        raise UserError(f"{folder.root} holds another kind of run. Use another base_dir.")
    changed = differences(_identity(found), _identity(wanted))
    if changed and found.iterations:
        raise UserError(
            f"{folder.root} holds a run with other settings ({'; '.join(changed[:4])}). "
            "Use those settings to resume it, or another base_dir."
        )
    return found if found.iterations else None


def experiment_settings(manifest: Manifest) -> dict[str, str]:
    """The bindings that decide what a run learns and logs."""
    return {key: value for key, value in manifest.settings.items() if not key.startswith(_FREE_SETTINGS)}


def _identity(manifest: Manifest) -> dict[str, Any]:
    spec = manifest.environment
    environment = {
        "game": spec.game,
        "sticky_actions": spec.sticky_probability > 0,
        **dataclasses.asdict(spec),
    }
    return {**environment, **experiment_settings(manifest)}


class Checkpoint(NamedTuple):
    """The state after a run's last finished iteration, and the run that it belongs to."""

    saved: Saved
    folder: RunFolder
    manifest: Manifest


class Store:
    """The writable side of a run folder. The caller holds its lock."""

    def __init__(self, folder: RunFolder, lock: RunLock, wanted: Manifest):
        self.folder = folder
        self._lock = lock
        found = existing_run(folder, wanted)
        progress = {"iterations": found.iterations, "shards": found.shards} if found else {}
        self.manifest = dataclasses.replace(wanted, **progress)  # type: ignore[arg-type]

    def load_checkpoint(self) -> Checkpoint | None:
        if not self.manifest.iterations:
            return None
        path = self.folder.checkpoint(self.manifest.iterations - 1)
        checkpoint = load(path)
        if checkpoint.record.get("commit") != _commit_id(self.manifest):
            raise damaged(path, "it belongs to another run or iteration")
        return Checkpoint(checkpoint, self.folder, self.manifest)

    def begin(self, config_text: str) -> None:
        """Discards whatever is newer than the manifest, and records the config."""
        shutil.rmtree(self.folder.staging, ignore_errors=True)
        for iteration, path in self.folder.iteration_files():
            if iteration >= self.manifest.iterations:
                path.unlink()
        self._prune()
        write_manifest(self.folder, self.manifest)
        with atomic_write(self.folder, self.folder.config) as file:
            file.write(config_text.encode())

    def commit(self, manifest: Manifest, record: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        """Writes the checkpoint, and then the manifest that makes the iteration's files count."""
        path = self.folder.checkpoint(manifest.iterations - 1)
        save(self.folder, path, {**record, "commit": _commit_id(manifest)}, arrays)
        self._lock.check()
        write_manifest(self.folder, manifest)
        self.manifest = manifest
        self._prune()

    def _prune(self) -> None:
        for _, path in numbered_files(self.folder.checkpoints)[:-2]:
            path.unlink()


def _commit_id(manifest: Manifest) -> list[Any]:
    """Ties a checkpoint to its place in its run."""
    frames = manifest.shards[-1].checksums["observation"] if manifest.shards else None
    return [manifest.environment.game, manifest.agent, manifest.seed, manifest.iterations, frames]
