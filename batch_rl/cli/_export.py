"""Writes a dataset in another format. The source is never changed."""

import argparse

from batch_rl.config.flags import LastOne, natural, positive
from batch_rl.interop.export import export
from batch_rl.system.output import say
from batch_rl.system.progress import ProgressBar


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a run, a game's folder, or a root of games")
    parser.add_argument("destination", metavar="DEST", help="a new folder")
    parser.add_argument("--format", required=True, choices=("dqn_replay", "d4rl_atari", "minari", "compact"))
    parser.add_argument(
        "--subset", action=LastOne, default="all", help="such as 10%%, paper:1%% or shards:0-9"
    )
    parser.add_argument("--seed", type=natural, default=0, help="of a random subset; default: 0")
    parser.add_argument(
        "--shard_rows", type=positive, default=1_000_000, metavar="N", help="default: 1,000,000"
    )


def run(flags: argparse.Namespace) -> None:
    with ProgressBar() as bar:
        lines = export(
            flags.source,
            flags.destination,
            flags.format,
            subset=flags.subset,
            seed=flags.seed,
            shard_rows=flags.shard_rows,
            on_progress=lambda share: bar.show(share, "exporting"),
        )
    say("\n".join(lines))
