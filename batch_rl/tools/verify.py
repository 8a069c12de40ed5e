"""Checks a whole run: its shards, its policies and its newest checkpoint."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batch_rl.dataset.files import read_archive
from batch_rl.dataset.index import Run
from batch_rl.dataset.layout import RunFolder, numbered_files
from batch_rl.dataset.manifest import read_manifest
from batch_rl.dataset.shard import Shard
from batch_rl.dataset.verify import collecting, verify_shard
from batch_rl.system.machine import usable_cores
from batch_rl.system.progress import OnProgress
from batch_rl.system.wording import counted


def verify_run(
    folder: RunFolder, resimulate: int | str | None, on_progress: OnProgress
) -> tuple[str, list[str]]:
    """Returns a summary of what was checked, and a line for each problem.

    `resimulate` is how many episodes to play again on the emulator, or "all".
    """
    summary = ""
    problems: list[str] = []
    with collecting(problems):
        run = folder, read_manifest(folder)
        summary = _check_files(run, on_progress, problems)
        if resimulate is not None and not problems and run[1].shards:
            summary += _check_episodes(run, resimulate, on_progress, problems)
    return summary, problems


def _check_files(run: Run, on_progress: OnProgress, problems: list[str]) -> str:
    folder, manifest = run
    policies = [
        path for iteration, path in numbered_files(folder.policies) if iteration < manifest.iterations
    ]
    checkpoint = folder.checkpoint(manifest.iterations - 1)
    for path in filter(Path.exists, (*policies, checkpoint)):
        with collecting(problems):
            read_archive(path)
    pool = ThreadPoolExecutor(min(4, usable_cores()))
    try:
        results = pool.map(lambda info: verify_shard(Shard(folder, manifest, info)), manifest.shards)
        for done, found in enumerate(results, 1):
            problems += found
            on_progress(done / len(manifest.shards), f"checking {folder.root}")
    finally:
        pool.shutdown(cancel_futures=True)
    summary = f"{counted(len(manifest.shards), 'shard')}, {manifest.num_steps:,} steps"
    if manifest.settings and manifest.iterations and not checkpoint.exists():  # A published copy has none.
        summary += f"; it cannot resume, as {checkpoint.relative_to(folder.root)} is missing"
    return summary


def _check_episodes(run: Run, wanted: int | str, on_progress: OnProgress, problems: list[str]) -> str:
    from batch_rl.tools._replayer import check_against_emulator  # Loads ALE.

    episodes = sum(info.episodes for info in run[1].shards)
    count = min(episodes, wanted) if isinstance(wanted, int) else episodes
    played = itertools.count(1)
    problems += check_against_emulator(
        run, count, lambda _: on_progress(next(played) / count, "playing episodes again")
    )
    return f"; {count:,} episodes match the emulator"
