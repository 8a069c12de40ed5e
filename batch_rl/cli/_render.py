"""Plays an episode again, and saves it as a colour GIF or MP4 at the console's full resolution."""

import argparse

from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.tools.render import render_episode


def add_flags(parser: Parser) -> None:
    parser.argument("path", "PATH", "a run, a game's folder, or a dataset's name")
    parser.option(
        "--episode=N", "which episode, counting from 0, or from -1 for the last", type=int, default=-1
    )
    parser.selection("--subset", "count episodes within this subset, such as top:1%", default="all")
    parser.count("--max_steps=N", "stop after this many steps")
    parser.option("--output=FILE", "a .gif or .mp4; default: GAME_episode_N.gif")


def run(flags: argparse.Namespace) -> None:
    output, steps, raw_return, mean_return = render_episode(
        flags.path, flags.episode, flags.subset, flags.max_steps, flags.output
    )
    say(
        f"Wrote {output}: {steps:,} steps of an episode with return {raw_return:g}. "
        f"The mean return of the subset '{flags.subset}' is {mean_return:,.1f}."
    )
