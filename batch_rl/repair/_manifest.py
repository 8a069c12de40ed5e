"""Works out the manifest that a run should have, from all that its folder holds."""

import ast
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from batch_rl.config.text import split_gin_text
from batch_rl.console.progress import tracked
from batch_rl.console.wording import numbered
from batch_rl.errors import UserError
from batch_rl.runs.checkpoints import load_checkpoint, manifest_in_checkpoint
from batch_rl.runs.policies import SavedPolicy, load_policy
from batch_rl.runs.survey import continues
from batch_rl.storage.faults import by_cause
from batch_rl.storage.files import command_for
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, read_manifest
from batch_rl.storage.migrations import with_later_settings
from batch_rl.storage.provenance import UNKNOWN_PLATFORM, FixedData, Platform
from batch_rl.storage.shard import Shard
from batch_rl.storage.verify import describe_shard


def config_text(folder: RunFolder) -> str:
    """Returns whatever is left of the run's `config.gin`, or "" if the file is missing."""
    return folder.config.read_text("utf-8", "replace") if folder.config.exists() else ""


def whole_policies(folder: RunFolder) -> Iterator[SavedPolicy]:
    """Yields the run's undamaged policies, newest first."""
    for iteration, path in reversed(numbered_files(folder.policies)):
        with contextlib.suppress(UserError):
            yield load_policy(path, iteration)


def best_copy(folder: RunFolder, listed: Manifest | None) -> Manifest | None:
    """Returns whichever of the manifest and its copies matches the most shards, and then has the most iterations."""
    copies = [
        listed,
        *(manifest_in_checkpoint(folder, i) for i, _ in reversed(numbered_files(folder.checkpoints))),
    ]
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


def from_settings(folder: RunFolder, unknown: list[str]) -> Manifest:
    """Rebuilds the run's manifest as it was before the first iteration, from a policy or else from `config.gin`."""
    text = config_text(folder)
    written = split_gin_text(text)[1]
    if policy := next(whole_policies(folder), None):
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
    except (KeyError, ValueError, SyntaxError, TypeError) as error:
        raise UserError(
            f"{folder.root} has no whole manifest, checkpoint, policy or config.gin, so nothing says what its game "
            "and settings were. Restore one of them from a copy. `batch-rl import` can also read Atari shards "
            "without them, once replay_logs is copied to a folder of its own."
        ) from error
    if manifest.has_fixed_policy and not offline:
        cut_short = (policy.iteration + 1 for policy in whole_policies(folder) if policy.cut_short)
        return dataclasses.replace(manifest, cut_short=next(cut_short, 0))
    if not offline:
        return manifest
    unknown.append(
        "which data the run learned from. The next resume records whatever --replay_dir it is given"
    )
    return dataclasses.replace(manifest, fixed_data=FixedData(subset=value("OfflineData.subset")))


def _environment(settings: dict[str, str]) -> EnvironmentSpec:
    # Imported here, since they load JAX and ALE.
    from batch_rl.config.environment import described_environment
    from batch_rl.config.settings import Environment
    from batch_rl.envs.gym import id_modules

    prefix = "Environment."
    fields = {
        key.removeprefix(prefix): ast.literal_eval(v) for key, v in settings.items() if key.startswith(prefix)
    }
    if "Runner.num_envs" not in settings or id_modules(fields["gym_id"]):
        raise ValueError("the config alone does not describe the environment")
    return described_environment(
        Environment(**fields), ast.literal_eval(settings["Runner.max_steps_per_episode"])
    )


def with_unlisted(folder: RunFolder, manifest: Manifest, drop_lost: bool, unknown: list[str]) -> Manifest:
    """Adds the finished iterations whose files the manifest does not list."""
    first = manifest.iterations
    newest = max((iteration for iteration, _ in folder.iteration_files()), default=-1)
    # A policy is written before its checkpoint, so alone it does not show that an offline iteration finished.
    end = newest + folder.checkpoint(newest).exists() if manifest.offline else newest + 1
    for index in tracked(range(first, end), "reading unlisted iterations"):
        try:
            shard = None if manifest.offline else describe_shard(folder, manifest, index)
            platform = _platform_in_checkpoint(folder, manifest.with_iteration(UNKNOWN_PLATFORM, shard))
            manifest = manifest.with_iteration(platform, shard)
        except UserError as error:
            if index < newest and not drop_lost:
                raise UserError(
                    f"{by_cause(folder, [error], advice=False)[0]} No copy of the manifest says what shard {index} "
                    "held, so it cannot be made again. Restore that file from a copy, or go on without the shard: "
                    f"{command_for('repair', folder, '--drop_lost')}"
                ) from error
            if index == newest:  # A crash may have cut its commit short. The next resume plays it.
                manifest = dataclasses.replace(manifest, iterations=index)
    if lacking := [
        i for i in range(first, manifest.iterations) if manifest.platform_of(i) == UNKNOWN_PLATFORM
    ]:
        unknown.append(f"which machine and library versions made {numbered('iteration', lacking)}")
    return manifest


def _platform_in_checkpoint(folder: RunFolder, manifest: Manifest) -> Platform:
    """Returns the platform of the manifest's last iteration, if that still has a checkpoint to say it."""
    try:
        return load_checkpoint(folder, manifest, manifest.iterations - 1).record.platform
    except UserError:
        return UNKNOWN_PLATFORM
