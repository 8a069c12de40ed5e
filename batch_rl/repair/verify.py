"""Checks a whole run: its shards, its policies, and all that a resume needs."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

from batch_rl.console.progress import progress
from batch_rl.console.wording import counted
from batch_rl.errors import UserError
from batch_rl.runs.experiment import fits
from batch_rl.runs.policies import load_policy
from batch_rl.runs.survey import is_kept_as_data, read_finished, survey
from batch_rl.storage.compact import is_compact
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.faults import by_cause, missing_errors, unlisted_error
from batch_rl.storage.files import damaged
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.manifest import Run
from batch_rl.storage.metrics_file import read_metrics
from batch_rl.storage.shard import Shard
from batch_rl.storage.verify import collecting, verify_shard
from batch_rl.system.machine import usable_cores


def verify_run(
    folder: RunFolder, resimulate: int | str | None, named: PathLike, trust: bool
) -> tuple[str, list[str]]:
    """Returns a summary of what was checked, and a line for each cause of trouble.

    `resimulate` is how many episodes to play again on the emulator, or "all". `named` is the folder that the user gave.
    """
    if not (folder.manifest.exists() or folder.spare_manifest.exists() or folder.iteration_files()):
        return "not started", []
    summary = ""
    problems: list[UserError] = []
    with collecting(problems):
        manifest = read_finished(folder)
        run = folder, manifest
        summary = f"{counted(len(manifest.shards), 'shard')}, {manifest.num_steps:,} steps"
        if manifest.offline:
            summary = f"an offline run of {counted(manifest.iterations, 'iteration')}"
        compact = is_compact(folder, manifest) and is_kept_as_data(folder, manifest)
        problems += shard_faults(run, has_frames=not compact)
        if compact:
            summary += "; it is stored without its frames, which are checked as they are made"
        elif manifest.settings and manifest.iterations and is_kept_as_data(folder, manifest):
            summary += "; it is kept as data alone, and cannot resume"
            problems += policy_faults(run) if folder.policies.exists() else ()
        elif manifest.settings:
            problems[:] = survey(folder, manifest, problems).faults + policy_faults(run)
        if unlisted := unlisted_error(folder, manifest.iterations):
            problems.append(unlisted)
        read_metrics(folder)  # A file past its limits would stop a resume.
        if resimulate is not None and not problems and manifest.shards:
            from batch_rl.repair._emulator import check_against_emulator  # Loads ALE.

            episodes = sum(info.episodes for info in manifest.shards)
            count = min(episodes, resimulate) if isinstance(resimulate, int) else episodes
            problems += map(UserError, check_against_emulator(run, count, named, trust))
            summary += f"; {count:,} episodes match the emulator"
    return summary, by_cause(folder, problems)


def shard_faults(run: Run, *, has_frames: bool = True) -> list[UserError]:
    """Reads every byte of every shard, and returns the problems that it finds."""
    folder, manifest = run
    faults: list[UserError] = []
    pool = ThreadPoolExecutor(min(4, usable_cores()))
    try:
        results = pool.map(
            lambda info: verify_shard(Shard(folder, manifest, info), has_frames=has_frames), manifest.shards
        )
        for done, found in enumerate(results, 1):
            faults += found
            progress(done / len(manifest.shards), f"checking {folder.root}")
    finally:
        pool.shutdown(cancel_futures=True)
    return faults


def policy_faults(run: Run) -> list[UserError]:
    """Finds the policy files that are damaged, and those that the run must have saved but that are missing."""
    folder, manifest = run
    faults: list[UserError] = []
    # A resume may change the period, so each policy's own config says what it was at the time.
    settings = {manifest.iterations: manifest.settings}
    for iteration, path in numbered_files(folder.policies):
        if iteration < manifest.iterations:
            with collecting(faults):
                policy = load_policy(path)
                if policy.iteration != iteration or not fits(manifest, policy.settings):
                    raise damaged(path, "it belongs to another run or iteration")
                settings[iteration] = policy.settings
    periods = {}
    for iteration, bindings in settings.items():
        with contextlib.suppress(KeyError, ValueError):
            periods[iteration] = max(1, int(bindings["Runner.policy_period"]))
    expected = {manifest.iterations - 1} if manifest.iterations == manifest.planned_iterations else set()
    for before, after in itertools.pairwise([-1, *sorted(periods)]):
        both = periods.get(before, periods[after]), periods[after]
        expected |= {i for i in range(before + 1, after) if not any(i % period for period in both)}
    given_up = folder.given_up.read_text("utf-8", "replace").split() if folder.given_up.exists() else []
    absent = (path for path in map(folder.policy, sorted(expected)) if not path.exists())
    return faults + missing_errors(path for path in absent if path.name not in given_up)
