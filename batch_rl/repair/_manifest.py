"""Works out the manifest that a run should have, from all that its folder holds."""

import ast
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from batch_rl.config.text import split_gin_text
from batch_rl.console.progress import tracked
from batch_rl.console.wording import counted, numbered
from batch_rl.errors import UserError
from batch_rl.repair._plan import Plan
from batch_rl.runs.checkpoints import load_checkpoint, manifest_in_checkpoint
from batch_rl.runs.experiment import continues
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.storage.faults import unlisted_error
from batch_rl.storage.files import FileError
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, read_manifest
from batch_rl.storage.migrations import with_later_settings
from batch_rl.storage.provenance import UNKNOWN_PLATFORM, FixedData
from batch_rl.storage.shard import Shard
from batch_rl.storage.verify import describe_shard


def find_manifest(plan: Plan) -> Manifest | None:
    """Returns the run's manifest, and plans to write it if the file says otherwise. None is for a run to start over."""
    folder, listed = plan.folder, None
    found = "The manifest does not list all that the run has finished."
    try:
        listed = read_manifest(folder)
    except FileError as error:
        found = error.cause
    copy = _best_copy(plan.view, listed)
    if not (manifest := copy or _from_settings(plan)):
        _start_over(plan, found)
        return None
    copied = manifest.iterations
    if manifest is not listed or unlisted_error(folder, copied):
        manifest = _with_unlisted(plan, manifest)
    if manifest.shards and manifest.shards[-1].index >= copied:
        span = numbered("shard", range(copied, manifest.iterations))
        plan.unknown.append(f"the checksums that {span} first had. The files are whole, and fit each other")
    if listed and not continues(manifest, listed):
        found = "The manifest is another run's."
    if manifest != listed:
        origin = "the copy that the run holds" if copy else "the run's settings and files"
        action = f"Rebuild the manifest from {origin}, with {counted(manifest.iterations, 'iteration')}."
        plan.add(found, action, plan.write_manifest, manifest)
    return manifest


def _start_over(plan: Plan, found: str) -> None:
    """Plans to clear a folder in which nothing says the settings. It refuses if more than one iteration is there."""
    folder, files = plan.folder, plan.folder.iteration_files()
    if any(iteration for iteration, _ in files):
        raise UserError(
            f"{folder.root} has no whole manifest, checkpoint, policy or config.gin, so nothing says what its game "
            "and settings were. Restore one of them from a copy. `batch-rl import` can also read Atari shards "
            "without them, once replay_logs is copied to a folder of its own."
        )
    if files or folder.manifest.exists():
        found += " The run has got no further than its first iteration, and nothing says its settings."
        paths = [folder.manifest, *(path for _, path in files)]
        plan.add(found, "Set its files aside, so that it can start again.", plan.set_aside, paths)


def config_text(folder: RunFolder) -> str:
    """Returns whatever is left of the run's `config.gin`, or "" if the file is missing."""
    return folder.config.read_text("utf-8", "replace") if folder.config.exists() else ""


def whole_policies(folder: RunFolder) -> Iterator[SavedPolicy]:
    """Yields the run's undamaged policies, newest first."""
    for iteration, path in reversed(numbered_files(folder.policies)):
        with contextlib.suppress(UserError):
            yield load_policy(path, iteration)


def _best_copy(folder: RunFolder, listed: Manifest | None) -> Manifest | None:
    """Returns whichever of the manifest and its copies matches the most shards, and then has the most iterations."""
    newest_first = reversed(numbered_files(folder.checkpoints))
    copies = [listed, *(manifest_in_checkpoint(folder, iteration) for iteration, _ in newest_first)]
    with contextlib.suppress(UserError):
        copies.append(read_manifest(folder, spare=True))

    def merit(copy: Manifest) -> tuple[int, bool, int]:
        matching = sum(_matches(Shard(folder, copy, info)) for info in copy.shards)
        return matching, not listed or continues(copy, listed), copy.iterations

    return max(filter(None, copies), key=merit, default=None)


def _matches(shard: Shard) -> bool:
    for read in (lambda: shard.read_array("action"), lambda: shard.read_sidecar("start_state")):
        with contextlib.suppress(UserError):
            read()
            return True
    return False


def _from_settings(plan: Plan) -> Manifest | None:
    """Rebuilds the run's manifest as it was before the first iteration, from a policy or else from `config.gin`."""
    text = config_text(plan.folder)
    written = split_gin_text(text)[1]
    if policy := next(whole_policies(plan.folder), None):
        settings, offline = policy.settings, policy.offline
        settings |= {name: written[name] for name in ("Runner.num_iterations",) if name in written}
    else:
        whole = text.endswith("\n") and "Optimizer.name" in written  # As far as its text can show.
        settings, offline = written if whole else {}, "Runner.num_envs" not in written

    def value(name: str) -> Any:
        return ast.literal_eval(settings[name])

    try:
        manifest = Manifest(
            environment=policy.environment if policy else _environment(settings),
            agent=value("Agent.name"),
            seed=value("Runner.seed"),
            num_envs=1 if offline else value("Runner.num_envs"),
            offline=offline,
            settings=with_later_settings(settings),
            planned_iterations=value("Runner.num_iterations"),
        )
    except (KeyError, ValueError, SyntaxError, TypeError):
        return None
    if offline:
        plan.unknown.append("which data the run learned from. The next resume records its --replay_dir")
        return dataclasses.replace(manifest, fixed_data=FixedData(subset=value("OfflineData.subset")))
    if not manifest.has_fixed_policy:
        return manifest
    cut_short = (policy.iteration + 1 for policy in whole_policies(plan.folder) if policy.cut_short)
    return dataclasses.replace(manifest, cut_short=next(cut_short, 0))


def _environment(settings: dict[str, str]) -> EnvironmentSpec:
    # Imported here, since they load JAX and ALE.
    from batch_rl.config.environment import described_environment
    from batch_rl.config.settings import Environment
    from batch_rl.envs.gym import id_modules

    own = {name: text for name, text in settings.items() if name.startswith("Environment.")}
    fields = {name.removeprefix("Environment."): ast.literal_eval(text) for name, text in own.items()}
    if "Runner.num_envs" not in settings or id_modules(fields["gym_id"]):
        raise ValueError("the config alone does not describe the environment")
    time_limit = ast.literal_eval(settings["Runner.max_steps_per_episode"])
    return described_environment(Environment(**fields), time_limit)


def _with_unlisted(plan: Plan, manifest: Manifest) -> Manifest:
    """Adds the finished iterations whose files the manifest does not list."""
    folder, first = plan.view, manifest.iterations
    newest = max((iteration for iteration, _ in folder.iteration_files()), default=-1)
    # A policy is written before its checkpoint, so alone it does not show that an offline iteration finished.
    end = newest if manifest.offline and not folder.checkpoint(newest).exists() else newest + 1
    for index in tracked(range(first, end), "reading unlisted iterations"):
        try:
            shard = None if manifest.offline else describe_shard(folder, manifest, index)
        except UserError as error:
            if index < newest and not plan.drop_lost:
                raise UserError(
                    f"{plan.cause([error])} No copy of the manifest says what shard {index} held, so it cannot be "
                    f"made again. Restore that file from a copy, or go on without the shard: {plan.drop_command}"
                ) from error
            if index == newest:  # A crash may have cut its commit short. The next resume plays it.
                manifest = dataclasses.replace(manifest, iterations=index)
            continue
        platform = UNKNOWN_PLATFORM
        with contextlib.suppress(UserError):  # Only a checkpoint says what the iteration ran on.
            checkpoint = load_checkpoint(folder, manifest.with_iteration(platform, shard), index)
            platform = checkpoint.record.platform
        manifest = manifest.with_iteration(platform, shard)
    added = range(first, manifest.iterations)
    if lacking := [index for index in added if manifest.platform_of(index) == UNKNOWN_PLATFORM]:
        plan.unknown.append(f"which machine and library versions made {numbered('iteration', lacking)}")
    return manifest
