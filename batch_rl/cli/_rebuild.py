"""Restores missing or damaged observation files by playing their episodes again, on all cores."""

import argparse

from batch_rl.dataset._dataset import read_runs
from batch_rl.dataset._lock import RunLock
from batch_rl.experiment._progress import ProgressBar
from batch_rl.tools._replayer import rebuild


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a game's folder, or a root of games")


def run(flags: argparse.Namespace) -> None:
    runs = read_runs(flags.path)
    total, done = sum(manifest.num_steps for _, manifest in runs), 0
    with ProgressBar() as bar:

        def on_steps(steps: int) -> None:
            nonlocal done
            done += steps
            bar.show(done / total, f"{done:,} of {total:,} steps")

        for folder, manifest in runs:
            with RunLock(folder):
                shards = rebuild((folder, manifest), on_steps)
            outcome = f"rebuilt shards {', '.join(map(str, shards))}" if shards else "nothing to rebuild"
            print(f"{folder.root}: {outcome}. All frames match the manifest.", flush=True)
