"""Publishes a dataset without its frames, or writes it in another format. The source is never changed."""

import argparse

from batch_rl.config.flags import add_storage_flag
from batch_rl.console.output import say
from batch_rl.console.parser import Parser, natural
from batch_rl.errors import UserError
from batch_rl.interop.export_2019 import export_2019
from batch_rl.interop.export_minari import export_minari
from batch_rl.publish.export import export_compact


def add_flags(parser: Parser) -> None:
    parser.argument("source", "SRC", "a run, a game's folder, or a root of games")
    parser.argument(
        "destination", "DEST", "a new folder; for the compact format, also an s3://, gs:// or hf:// URL"
    )
    parser.option(
        "--format",
        "compact leaves out the frames, and the others are other tools' layouts",
        default="compact",
        choices=("compact", "dqn_replay", "d4rl_atari", "minari"),
    )
    parser.switch("--pack", "with compact: write one archive for each run, as is always done for a URL")
    add_storage_flag(parser)
    parser.selection(
        "--subset", "unless compact: export only this part, such as 10% or shards:0-9", default="all"
    )
    parser.option("--seed", "the seed of a random subset; default: 0", type=natural, default=0)
    parser.count("--shard_rows=N", "with dqn_replay or d4rl_atari: rows per shard", default=1_000_000)


def run(flags: argparse.Namespace) -> None:
    compact = flags.format == "compact"
    if compact and flags.subset != "all":
        raise UserError(
            "A compact export holds whole runs, since some games remember earlier episodes. Drop --subset."
        )
    if not compact and (flags.pack or flags.storage_option):
        raise UserError("--pack and --storage_option belong to --format=compact.")

    paths, part = (flags.source, flags.destination), {"subset": flags.subset, "seed": flags.seed}
    if compact:
        lines = export_compact(*paths, pack=flags.pack, options=dict(flags.storage_option))
    elif flags.format == "minari":
        lines = export_minari(*paths, **part)
    else:
        d4rl = flags.format == "d4rl_atari"
        lines = export_2019(*paths, **part, d4rl=d4rl, shard_rows=flags.shard_rows)
    say("\n".join(lines))
