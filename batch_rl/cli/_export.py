"""Publishes a dataset without its frames, or writes it in another format. The source is never changed."""

import argparse
import os
from pathlib import Path

from batch_rl.config.flags import add_storage_flag
from batch_rl.console.output import say
from batch_rl.console.parser import Parser, natural
from batch_rl.errors import UserError
from batch_rl.interop.export_2019 import export_2019
from batch_rl.interop.export_minari import export_minari
from batch_rl.publish.export import export_compact
from batch_rl.storage.copies import copy_note, split_copies
from batch_rl.storage.discovery import find_runs, named_folder, refuse_hiding
from batch_rl.storage.manifest import Run


def add_flags(parser: Parser) -> None:
    parser.argument("source", "SRC", "a run, a game's folder, a root of games, or a dataset's name")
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

    refuse_hiding(flags.source, Path(os.path.abspath(flags.destination)))  # A URL hides nothing.
    runs, destination = _runs_to_export(flags.source), flags.destination
    if compact:
        lines = export_compact(runs, destination, flags.pack, dict(flags.storage_option))
    elif flags.format == "minari":
        lines = [export_minari(list(runs.values()), destination, flags.subset, flags.seed)]
    else:
        d4rl = flags.format == "d4rl_atari"
        lines = export_2019(runs, destination, flags.subset, flags.seed, flags.shard_rows, d4rl=d4rl)
    say("\n".join(lines))


def _runs_to_export(source: str) -> dict[str, Run]:
    """Returns the runs by their paths inside `source`. Names the copies that it leaves out."""
    runs, copies = split_copies(find_runs(source, with_data=True), same_scores=False)
    for copy, original in copies.items():
        say(f"Note: {copy_note(copy, original)}")
    root = named_folder(source)
    return {folder.root.relative_to(root).as_posix(): (folder, manifest) for folder, manifest in runs}
