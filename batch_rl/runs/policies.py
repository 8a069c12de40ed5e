"""Saves a run's policies, and finds and loads the one that a command asks for."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batch_rl.config.text import gin_text, split_gin_text
from batch_rl.errors import UserError
from batch_rl.runs.checkpoints import load_checkpoint
from batch_rl.runs.saved import Saved, load, named_arrays, save
from batch_rl.storage.copies import split_copies
from batch_rl.storage.discovery import PathLike, find_runs, full_path, named_folder
from batch_rl.storage.files import parsing
from batch_rl.storage.layout import RunFolder, iteration_of, numbered_files, run_of
from batch_rl.storage.manifest import EnvironmentSpec, check_spec, read_manifest
from batch_rl.storage.npy import archive_names

if TYPE_CHECKING:
    from batch_rl.agents.policy import Policy, Weights
    from batch_rl.config.settings import Config


@dataclass(frozen=True, kw_only=True)
class PolicyRecord:
    """All that a policy file holds besides its weights."""

    iteration: int
    environment: EnvironmentSpec
    config_text: str  # The text of its run's config.gin.
    offline: bool
    eval_noop_max: int | None = None  # As its run set it. `config_text` may have 0 where it was not set.
    cut_short: bool = False  # Whether it is of a run that `Manifest.cut_short` would apply to.


@dataclass(frozen=True, kw_only=True)
class SavedPolicy(PolicyRecord):
    """The weights of one iteration, with the config and environment that are needed to act with them."""

    saved: Saved

    @property
    def path(self) -> Path:
        return self.saved.path

    @property
    def checksum(self) -> str:
        return self.saved.checksum("weights")

    @property
    def settings(self) -> dict[str, str]:
        return split_gin_text(self.config_text)[1]

    @property
    def run(self) -> RunFolder | None:
        """The run folder that holds the file, or None if the file is not in one."""
        return run_of(self.saved.path)

    def weights(self, policy: "Policy") -> "Weights":
        return self.saved.tree("weights", policy.weight_shapes())


def save_policy(
    folder: RunFolder, iteration: int, weights: Any, spec: EnvironmentSpec, config: "Config"
) -> None:
    record = PolicyRecord(
        iteration=iteration,
        environment=spec,
        config_text=config.text,
        offline=config.offline,
        eval_noop_max=config.runner.eval_noop_max,
    )
    save(folder, folder.policy(iteration), record, named_arrays("weights", weights))


def load_policy(path: PathLike, iteration: int | None = None) -> SavedPolicy:
    """Loads a policy file, or a run's policy of one iteration: by default the newest that has finished.

    Only some iterations have a policy file. The newest two have a checkpoint, which holds the same weights.
    """
    file = full_path(path)
    if not file.is_file():
        file = _find_policy(named_folder(path), iteration)
    run = run_of(file)
    if run and file in dict(numbered_files(run.checkpoints)).values():
        policy = _policy_in_checkpoint(run, iteration_of(file))
    else:
        policy = _policy_in_file(file)
    if iteration not in (None, policy.iteration):
        raise UserError(f"{file} is the policy of iteration {policy.iteration}, not {iteration}.")
    return policy


def _find_policy(path: Path, iteration: int | None) -> Path:
    folder = RunFolder(path.parent if path.name in ("policies", "checkpoints") else path)
    if not folder.policies.is_dir():
        runs, _ = split_copies(find_runs(folder.root), same_scores=True)
        folder = runs[0][0]
        if len(runs) > 1:
            raise UserError(f"{path} holds {len(runs)} runs. Name one, such as {folder.root}.")
    files = dict(numbered_files(folder.policies))
    newest = max(files, default=0)
    if folder.manifest.exists():  # A file newer than the manifest belongs to an unfinished commit.
        newest = read_manifest(folder).iterations - 1
        files = dict(numbered_files(folder.checkpoints)) | files
        files = {number: file for number, file in files.items() if number <= newest}
    if not files:
        raise UserError(f"{folder.root} has no saved policy. A run has one once it has trained an iteration.")
    if iteration is None and newest not in files:
        raise UserError(
            f"{folder.root} has finished iteration {newest}, but has lost that iteration's weights. Restore its "
            f"checkpoints, or name an older policy, such as {files[max(files)]}"
        )
    if iteration is not None and iteration not in files:
        listed = ", ".join(map(str, sorted(files)))
        raise UserError(f"{folder.root} has policies of iterations {listed}, not {iteration}.")
    return files[newest if iteration is None else iteration]


def _policy_in_file(file: Path) -> SavedPolicy:
    if any(name != "record" and not name.startswith("weights/") for name in archive_names(file)):
        raise UserError(f"{file} is not a policy. Name a run folder, or a file in its policies folder.")
    record, saved = load(file, PolicyRecord)
    with parsing(file):
        check_spec(record.environment)
    return SavedPolicy(**vars(record), saved=saved)


def _policy_in_checkpoint(folder: RunFolder, iteration: int) -> SavedPolicy:
    """Returns what the policy file of a checkpoint's iteration would hold."""
    manifest = read_manifest(folder)
    checkpoint = load_checkpoint(folder, manifest, iteration)
    with parsing(folder.config):
        imports = split_gin_text(folder.config.read_text("utf-8"))[0]
    # A run in which nothing learns has no learner, and keeps its weights under the policy's names.
    renamed = {re.sub("^learner/online/", "weights/", k): v for k, v in checkpoint.saved.arrays.items()}
    return SavedPolicy(
        iteration=iteration,
        environment=manifest.environment,
        config_text=gin_text(imports, manifest.settings),
        offline=manifest.offline,
        eval_noop_max=checkpoint.record.eval_noop_max,
        saved=Saved(checkpoint.saved.path, {k: v for k, v in renamed.items() if k.startswith("weights/")}),
    )
