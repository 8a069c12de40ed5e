"""Plays logged episodes again on all cores, and writes them with other observations. Run it again to resume."""

import argparse

from batch_rl.config.flags import LastOne, natural, positive
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.console.wording import counted
from batch_rl.tools.derive import Wanted, derive_runs


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SRC", help="a run, a game's folder or a root of games, also a compact export"
    )
    parser.add_argument("destination", metavar="DEST", help="a new folder")
    parser.add_argument(
        "--screen_size",
        type=positive,
        metavar="N",
        help="the frames' height and width; default: the source's",
    )
    parser.add_argument(
        "--color",
        "--colour",
        action="store_true",
        help="write frames of shape (N, N, 3) in place of grey ones",
    )
    parser.add_argument(
        "--ram", action="store_true", help="also keep the console's 128 bytes of memory at each step"
    )
    parser.add_argument(
        "--subset",
        action=LastOne,
        default="all",
        help="play only this part of each game, such as 10%% or shards:0-9",
    )
    parser.add_argument("--seed", type=natural, default=0, help="the seed of a random subset; default: 0")


def run(flags: argparse.Namespace) -> None:
    wanted = Wanted(
        screen_size=flags.screen_size, color=flags.color, ram=flags.ram, subset=flags.subset, seed=flags.seed
    )
    with ProgressBar() as bar:
        for folder, manifest, new, widened in derive_runs(flags.source, flags.destination, wanted, bar.show):
            resumed = f" ({new} new)" if new < len(manifest.shards) else ""
            whole = " Those that the subset cuts are whole here." if widened else ""
            say(
                f"{folder.root}: {manifest.num_steps:,} steps in {counted(len(manifest.shards), 'shard')}{resumed}, "
                f"with frames of shape {manifest.environment.observation_shape}. "
                f"Each episode matched the source.{whole}"
            )
