"""Checks the shards, policies and newest checkpoint of each run under PATH. Exits with 1 if any is damaged."""

import argparse

from batch_rl.config.flags import positive
from batch_rl.dataset.discovery import find_runs
from batch_rl.system.progress import ProgressBar
from batch_rl.tools.verify import verify_run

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
            summary, problems = verify_run(folder, flags.resimulate, bar.show)
            print("\n".join(problems) if problems else f"{folder.root}: OK, {summary}", flush=True)
            failed |= bool(problems)
    return int(failed)
