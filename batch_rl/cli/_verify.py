"""Checks each run under PATH. Exits with 1 if a file is missing or damaged, or if anything would stop a resume."""

import argparse

from batch_rl.config.flags import add_trust_flag
from batch_rl.console.output import say
from batch_rl.console.parser import Parser, positive
from batch_rl.console.wording import plain
from batch_rl.repair.verify import verify_run
from batch_rl.storage.discovery import survey_runs

_SAMPLE = 10


def add_flags(parser: Parser) -> None:
    parser.argument("path", "PATH", "a run, a game's folder, a root of games, or a dataset's name")
    parser.option(
        "--resimulate=N|all",
        f"also play episodes again, and compare frames and rewards: {_SAMPLE} per run, N, or all",
        nargs="?",
        const=_SAMPLE,
        type=lambda text: text if text == "all" else positive(text),
    )
    add_trust_flag(parser)


def run(flags: argparse.Namespace) -> int:
    failed = False
    for folder in survey_runs(flags.path):
        summary, problems = verify_run(folder, flags.resimulate, flags.path, flags.trust)
        say("\n".join(map(plain, problems or [f"{folder.root}: OK, {summary}"])))
        failed |= bool(problems)
    return int(failed)
