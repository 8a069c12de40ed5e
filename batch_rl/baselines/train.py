"""Trains an agent online and logs every step that it takes. Run the same command again to resume."""

from collections.abc import Sequence

from batch_rl.experiment import _flags
from batch_rl.experiment._program import run_program

__all__: list[str] = []


def _main(argv: Sequence[str] | None = None) -> None:
    parser = _flags.Parser(prog="python -m batch_rl.baselines.train", description=__doc__)
    _flags.add_output_flags(parser)
    _flags.add_run_flags(parser)
    flags = parser.parse_args(argv)
    config = _flags.config_from_flags(flags, offline=False)

    from batch_rl.baselines._trainer import OnlineTrainer
    from batch_rl.experiment._run import launch

    launch(lambda _: OnlineTrainer(config), flags.base_dir, dry_run=flags.dry_run)


if __name__ == "__main__":
    run_program(_main)
