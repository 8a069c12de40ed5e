"""Plays logged episodes again on all cores, and writes them with other observations. Run it again to resume."""

import argparse

from batch_rl.console.output import say
from batch_rl.console.parser import Parser, natural
from batch_rl.console.wording import counted
from batch_rl.tools.derive import Wanted, derive_runs


def add_flags(parser: Parser) -> None:
    parser.argument("source", "SRC", "a run, a game's folder, a root of games, or a dataset's name")
    parser.argument("destination", "DEST", "a new folder")
    parser.count("--screen_size=N", "the frames' height and width; default: the source's")
    parser.add_argument(
        "--color",
        "--colour",
        action="store_true",
        help="write frames of shape (N, N, 3) in place of grey ones",
    )
    parser.switch("--ram", "also keep the console's 128 bytes of memory at each step")
    parser.selection("--subset", "play only this part of each game, such as 10% or shards:0-9", default="all")
    parser.option("--seed", "the seed of a random subset; default: 0", type=natural, default=0)


def run(flags: argparse.Namespace) -> None:
    wanted = Wanted(
        screen_size=flags.screen_size, color=flags.color, ram=flags.ram, subset=flags.subset, seed=flags.seed
    )
    for folder, manifest, new, widened in derive_runs(flags.source, flags.destination, wanted):
        resumed = f" ({new} new)" if new < len(manifest.shards) else ""
        whole = " Those that the subset cuts are whole here." if widened else ""
        say(
            f"{folder.root}: {manifest.num_steps:,} steps in {counted(len(manifest.shards), 'shard')}{resumed}, "
            f"with frames of shape {manifest.environment.observation_shape}. "
            f"Each episode matched the source.{whole}"
        )
