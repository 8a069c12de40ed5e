"""Trains an agent on logged data, and evaluates it in the data's game. Rerun the command to resume."""

import argparse
from collections.abc import Sequence

from batch_rl.config.flags import Parser, add_data_flags, add_output_flags, add_run_flags, config_from_flags
from batch_rl.system.program import run_program

__all__: list[str] = []


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_output_flags(parser)
    add_data_flags(parser, required=True)
    add_run_flags(parser)
    parser.add_argument(
        "--init_checkpoint_dir", metavar="PATH", help="start from this run's last policy, or this policy file"
    )


def run(flags: argparse.Namespace) -> None:
    from batch_rl.training.run import run_experiment  # Loads JAX, which --help should not wait for.

    run_experiment(
        config_from_flags(flags, offline=True),
        flags.base_dir,
        replay_dirs=flags.replay_dir,
        init_checkpoint_dir=flags.init_checkpoint_dir,
        dry_run=flags.dry_run,
        trust=flags.trust,
    )


def _main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m batch_rl.fixed_replay.train", description=__doc__)
    add_flags(parser)
    run(parser.parse_args(argv))


if __name__ == "__main__":
    run_program(_main)
