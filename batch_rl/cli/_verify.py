"""Checks each run under PATH. Exits with 1 if a file is missing or damaged, or if anything would stop a resume."""

import argparse

from batch_rl.config.flags import add_trust_flag, positive
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.console.wording import plain
from batch_rl.repair.verify import verify_run
from batch_rl.storage.discovery import survey_runs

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
    add_trust_flag(parser)


def run(flags: argparse.Namespace) -> int:
    failed = False
    with ProgressBar() as bar:
        for folder in survey_runs(flags.path):
            summary, problems = verify_run(folder, flags.resimulate, flags.path, flags.trust, bar.show)
            say("\n".join(map(plain, problems or [f"{folder.root}: OK, {summary}"])))
            failed |= bool(problems)
    return int(failed)
