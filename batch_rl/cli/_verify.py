"""Checks the shards, policies and newest checkpoint of each run under PATH. Exits with 1 if any is damaged."""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batch_rl.dataset._dataset import Run
from batch_rl.dataset._discovery import find_runs
from batch_rl.dataset._files import read_archive
from batch_rl.dataset._layout import numbered_files
from batch_rl.dataset._manifest import read_manifest
from batch_rl.dataset._shard import Shard
from batch_rl.dataset._verify import collecting, verify_shard
from batch_rl.experiment._flags import positive
from batch_rl.experiment._machine import usable_cores
from batch_rl.experiment._progress import ProgressBar
from batch_rl.experiment._wording import counted

_SAMPLE = 10


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a game's folder, or a root of games")
    parser.add_argument(
        "--resimulate",
        nargs="?",
        const=_SAMPLE,
        type=lambda text: text if text == "all" else positive(text),
        metavar="N|all",
        help=f"also play episodes again, and compare frames and rewards: {_SAMPLE} per run, N, or all",
    )


def run(flags: argparse.Namespace) -> int:
    failed = False
    with ProgressBar() as bar:
        for folder in find_runs(flags.path):
            problems: list[str] = []
            with collecting(problems):
                summary = _verify((folder, read_manifest(folder)), flags.resimulate, bar, problems)
            print("\n".join(problems) if problems else f"{folder.root}: OK, {summary}", flush=True)
            failed |= bool(problems)
    return int(failed)


def _verify(run: Run, resimulate: int | str | None, bar: ProgressBar, problems: list[str]) -> str:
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
            bar.show(done / len(manifest.shards), f"checking {folder.root}")
    finally:
        pool.shutdown(cancel_futures=True)
    summary = f"{counted(len(manifest.shards), 'shard')}, {manifest.num_steps:,} steps"
    if manifest.settings and manifest.iterations and not checkpoint.exists():  # A published copy has none.
        summary += f"; it cannot resume, as {checkpoint.relative_to(folder.root)} is missing"
    if resimulate is None or problems or not manifest.shards:
        return summary
    from batch_rl.tools._replayer import check_against_emulator

    episodes = sum(info.episodes for info in manifest.shards)
    count = min(episodes, resimulate) if isinstance(resimulate, int) else episodes
    played = itertools.count(1)
    problems += check_against_emulator(
        run, count, lambda _: bar.show(next(played) / count, "playing episodes again")
    )
    return f"{summary}; {count:,} episodes match the emulator"
