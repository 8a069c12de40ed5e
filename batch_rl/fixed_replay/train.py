"""Trains an agent on logged data, and evaluates it in the data's game. Rerun the command to resume."""

from collections.abc import Sequence

from batch_rl.experiment import _flags
from batch_rl.experiment._program import run_program

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> None:
    parser = _flags.Parser(prog="python -m batch_rl.fixed_replay.train", description=__doc__)
    _flags.add_output_flags(parser)
    _flags.add_data_flags(parser, required=True)
    _flags.add_run_flags(parser)
    parser.add_argument(
        "--init_checkpoint_dir", metavar="PATH", help="start from this run's last policy, or this policy file"
    )
    flags = parser.parse_args(argv)
    config = _flags.config_from_flags(flags, offline=True)

    from batch_rl.experiment._run import launch
    from batch_rl.fixed_replay._trainer import OfflineTrainer

    launch(
        lambda folder: OfflineTrainer(config, flags.replay_dir, folder, flags.init_checkpoint_dir),
        flags.base_dir,
        dry_run=flags.dry_run,
    )


if __name__ == "__main__":
    run_program(_main)
