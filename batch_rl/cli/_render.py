"""Plays an episode again, and saves it as a colour GIF or MP4 at the console's full resolution."""

import argparse

from batch_rl.config.flags import LastOne, positive
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar
from batch_rl.tools.render import render_episode


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, or a game's folder")
    parser.add_argument(
        "--episode",
        type=int,
        default=-1,
        metavar="N",
        help="which episode, counting from 0; default: -1, the last",
    )
    parser.add_argument(
        "--subset", action=LastOne, default="all", help="count episodes within this subset, such as top:1%%"
    )
    parser.add_argument("--max_steps", type=positive, metavar="N", help="stop after this many steps")
    parser.add_argument("--output", metavar="FILE", help="a .gif or .mp4; default: GAME_episode_N.gif")


def run(flags: argparse.Namespace) -> None:
    with ProgressBar() as bar:
        output, steps, raw_return, mean_return = render_episode(
            flags.path, flags.episode, flags.subset, flags.max_steps, flags.output, bar.show
        )
    say(
        f"Wrote {output}: {steps:,} steps of an episode with return {raw_return:g}. "
        f"The mean return of the subset '{flags.subset}' is {mean_return:,.1f}."
    )
