"""Publishes a dataset without its frames, or writes it in another format. The source is never changed."""

import argparse

from batch_rl.config.flags import LastOne, add_storage_flag, natural, positive
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.errors import UserError
from batch_rl.interop.export_2019 import export_2019
from batch_rl.interop.export_minari import export_minari
from batch_rl.publish.export import export_compact


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a run, a game's folder, or a root of games")
    parser.add_argument(
        "destination",
        metavar="DEST",
        help="a new folder; for the compact format, also an s3://, gs:// or hf:// URL",
    )
    parser.add_argument(
        "--format",
        default="compact",
        choices=("compact", "dqn_replay", "d4rl_atari", "minari"),
        help="compact leaves out the frames, and the others are other tools' layouts; default: compact",
    )
    parser.add_argument(
        "--pack",
        action="store_true",
        help="with compact: write one archive for each run, as is always done for a URL",
    )
    add_storage_flag(parser)
    parser.add_argument(
        "--subset",
        action=LastOne,
        default="all",
        help="export only this part, such as 10%% or shards:0-9; not with compact",
    )
    parser.add_argument("--seed", type=natural, default=0, help="the seed of a random subset; default: 0")
    parser.add_argument(
        "--shard_rows",
        type=positive,
        default=1_000_000,
        metavar="N",
        help="with dqn_replay or d4rl_atari: rows per shard; default: 1,000,000",
    )


def run(flags: argparse.Namespace) -> None:
    compact = flags.format == "compact"
    if compact and flags.subset != "all":
        raise UserError(
            "A compact export holds whole runs, since some games remember earlier episodes. Drop --subset."
        )
    if not compact and (flags.pack or flags.storage_option):
        raise UserError("--pack and --storage_option belong to --format=compact.")
    with ProgressBar() as bar:

        def show(share: float) -> None:
            bar.show(share, "exporting")

        paths, part = (flags.source, flags.destination), {"subset": flags.subset, "seed": flags.seed}
        if compact:
            lines = export_compact(
                *paths, pack=flags.pack, options=dict(flags.storage_option), on_progress=show
            )
        elif flags.format == "minari":
            lines = export_minari(*paths, **part, on_progress=show)
        else:
            d4rl = flags.format == "d4rl_atari"
            lines = export_2019(*paths, **part, d4rl=d4rl, shard_rows=flags.shard_rows, on_progress=show)
    say("\n".join(lines))
