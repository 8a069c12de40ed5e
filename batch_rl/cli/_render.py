"""Plays an episode again, and saves it as a colour GIF or MP4 at the console's full resolution."""

import argparse
import itertools
from collections.abc import Iterator

from batch_rl.dataset._dataset import open_runs, read_runs
from batch_rl.dataset._discovery import full_path
from batch_rl.dataset._files import Array
from batch_rl.errors import UserError
from batch_rl.experiment._flags import positive
from batch_rl.experiment._progress import ProgressBar
from batch_rl.tools import resimulate
from batch_rl.tools._video import write_video


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, or a game's folder")
    parser.add_argument(
        "--episode", type=int, default=-1, metavar="N", help="from 0; by default the last, -1"
    )
    parser.add_argument("--subset", default="all", help="count episodes within this subset, such as top:1%%")
    parser.add_argument("--max_steps", type=positive, metavar="N", help="stop after this many steps")
    parser.add_argument("--output", metavar="FILE", help="a .gif or .mp4; by default GAME_episode_N.gif")


def run(flags: argparse.Namespace) -> None:
    data = open_runs(read_runs(flags.path), need_frames=False).subset(flags.subset)
    try:
        episode = data.episodes[flags.episode]
    except IndexError as error:
        raise UserError(str(error)) from None
    output = full_path(
        flags.output or f"{data.environment.game}_episode_{flags.episode % data.num_episodes}.gif"
    )
    steps = min(len(episode), flags.max_steps or len(episode))
    limit = 1 + steps * data.environment.frame_skip
    frames = itertools.islice(resimulate(episode), limit)
    with ProgressBar() as bar:

        def screens() -> Iterator[Array]:
            for done, frame in enumerate(frames):
                bar.show(done / limit, "rendering")
                yield frame.rgb

        write_video(screens(), output)
    print(f"Wrote {output}: {steps:,} steps of an episode with return {episode.raw_return:g}")
