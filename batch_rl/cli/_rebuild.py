"""Restores missing or damaged observation files by playing their episodes again, on all cores."""

import argparse

from batch_rl.config.flags import add_trust_flag
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.tools.rebuild import rebuild_runs


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a game's folder, or a root of games")
    add_trust_flag(parser)


def run(flags: argparse.Namespace) -> None:
    with ProgressBar() as bar:
        for folder, shards in rebuild_runs(flags.path, flags.trust, bar.show):
            outcome = f"rebuilt shards {', '.join(map(str, shards))}" if shards else "nothing to rebuild"
            say(f"{folder.root}: {outcome}. All frames match the manifest.")
