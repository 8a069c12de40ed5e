"""Restores missing or damaged observation files by playing their episodes again, on all cores."""

import argparse

from batch_rl.system.progress import ProgressBar
from batch_rl.tools.rebuild import rebuild_runs


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a game's folder, or a root of games")


def run(flags: argparse.Namespace) -> None:
    with ProgressBar() as bar:
        for folder, shards in rebuild_runs(flags.path, bar.show):
            outcome = f"rebuilt shards {', '.join(map(str, shards))}" if shards else "nothing to rebuild"
            print(f"{folder.root}: {outcome}. All frames match the manifest.", flush=True)
