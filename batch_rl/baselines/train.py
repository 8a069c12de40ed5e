"""Trains an agent online and logs every step that it takes. Run the same command again to resume."""

import argparse
from collections.abc import Sequence

from batch_rl.console.parser import Parser
from batch_rl.program import run_program
from batch_rl.training.command import add_training_flags, train_from_flags

__all__: list[str] = []


def add_flags(parser: Parser) -> None:
    add_training_flags(parser, offline=False)


def run(flags: argparse.Namespace) -> None:
    train_from_flags(flags, offline=False)


def _main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m batch_rl.baselines.train", description=__doc__)
    add_flags(parser)
    run(parser.parse_args(argv))


if __name__ == "__main__":
    run_program(_main)
