"""Saves a run's policies, and finds and loads the one that a command asks for."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from batch_rl.config.text import gin_text, split_gin_text
from batch_rl.errors import UserError
from batch_rl.runs.checkpoints import load_checkpoint
from batch_rl.runs.saved import Saved, load, named_arrays, save
from batch_rl.storage.discovery import PathLike, find_run, full_path
from batch_rl.storage.files import damaged, parsing
from batch_rl.storage.layout import RunFolder, iteration_of, numbered_files, run_of
from batch_rl.storage.manifest import EnvironmentSpec, format_of, parse_spec, read_manifest, spec_fields

if TYPE_CHECKING:
    from batch_rl.agents.policy import Policy, Weights
    from batch_rl.config.settings import Config


class SavedPolicy(NamedTuple):
    """The weights of one iteration, with the config and environment that are needed to act with them."""

    saved: Saved
    iteration: int
    environment: EnvironmentSpec
    config_text: str
    offline: bool

    @property
    def eval_noop_max(self) -> int | None:
        """The run's `Runner.eval_noop_max`, or None if it is unset. Versions 0.1 and 0.2 wrote 0 for that."""
        return self.saved.record.get("eval_noop_max")

    @property
    def run(self) -> RunFolder | None:
        """The run folder that holds the file, or None if the file is not in one."""
        return run_of(self.saved.path)

    def weights(self, policy: "Policy") -> "Weights":
        return self.saved.tree("weights", policy.weight_shapes())


def save_policy(
    folder: RunFolder, iteration: int, weights: Any, spec: EnvironmentSpec, config: "Config"
) -> None:
    record = {
        "iteration": iteration,
        "format_version": format_of(spec),
        "environment": spec_fields(spec),
        "config": config.text,
        "offline": config.offline,
        "eval_noop_max": config.runner.eval_noop_max,
    }
    save(folder, folder.policy(iteration), record, named_arrays("weights", weights))


def load_policy(path: PathLike, iteration: int | None = None) -> SavedPolicy:
    """Loads a policy file, or a run's policy of one iteration: by default the newest that has finished.

    Only some iterations have a policy file. The newest two have a checkpoint, which holds the same weights.
    """
    file = full_path(path)
    if not file.is_file():
        file = _find_policy(file, iteration)
    run = run_of(file)
    is_checkpoint = run and file in dict(numbered_files(run.checkpoints)).values()
    saved = _policy_in_checkpoint(run, iteration_of(file)) if run and is_checkpoint else load(file)
    record = saved.record
    if "config" not in record:
        raise UserError(f"{file} is not a policy. Name a run folder, or a file in its policies folder.")
    try:
        spec = parse_spec(record["environment"])
        policy = SavedPolicy(saved, record["iteration"], spec, record["config"], record["offline"])
    except (KeyError, TypeError) as error:
        raise damaged(file, error) from error
    if iteration not in (None, policy.iteration):
        raise UserError(f"{file} is the policy of iteration {policy.iteration}, not {iteration}.")
    return policy


def _find_policy(path: Path, iteration: int | None) -> Path:
    folder = RunFolder(path.parent if path.name in ("policies", "checkpoints") else path)
    if not folder.policies.is_dir():
        folder = find_run(folder.root)
    files = dict(numbered_files(folder.policies))
    newest = max(files, default=0)
    if folder.manifest.exists():  # A file newer than the manifest belongs to an unfinished commit.
        newest = read_manifest(folder).iterations - 1
        files = dict(numbered_files(folder.checkpoints)) | files
        files = {number: files[number] for number in sorted(files) if number <= newest}
    if not files:
        raise UserError(f"{folder.root} has no saved policy. A run has one once it has trained an iteration.")
    if iteration is None and newest not in files:
        raise UserError(
            f"{folder.root} has finished iteration {newest}, but has lost that iteration's weights. Restore its "
            f"checkpoints, or name an older policy, such as {files[max(files)]}"
        )
    if iteration is not None and iteration not in files:
        raise UserError(
            f"{folder.root} has policies of iterations {', '.join(map(str, files))}, not {iteration}."
        )
    return files[newest if iteration is None else iteration]


def _policy_in_checkpoint(folder: RunFolder, iteration: int) -> Saved:
    """Returns what the policy file of a checkpoint's iteration would hold."""
    manifest = read_manifest(folder)
    checkpoint = load_checkpoint(folder, manifest, iteration).saved
    with parsing(folder.config):
        imports = split_gin_text(folder.config.read_text("utf-8"))[0]
    record = {
        "iteration": iteration,
        "environment": spec_fields(manifest.environment),
        "config": gin_text(imports, manifest.settings),
        "offline": manifest.source is not None,
        "eval_noop_max": checkpoint.record.get("eval_noop_max"),
    }
    # A run in which nothing learns has no learner, and keeps its weights under the policy's names.
    renamed = {
        re.sub("^learner/online/", "weights/", name): array for name, array in checkpoint.arrays.items()
    }
    return Saved(checkpoint.path, record, {k: v for k, v in renamed.items() if k.startswith("weights/")})
