"""Plays a logged episode again, and saves its screens as a video."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from batch_rl.console.progress import progress
from batch_rl.dataset.reader import open_runs, read_runs
from batch_rl.errors import UserError
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.system.arrays import Array
from batch_rl.tools._resimulate import resimulate
from batch_rl.tools._video import write_video


class Rendered(NamedTuple):
    path: Path
    steps: int
    raw_return: float
    mean_return: float  # Of the subset that the episode was taken from.


def render_episode(
    path: PathLike, number: int, subset: str, max_steps: int | None, output: PathLike | None
) -> Rendered:
    """Renders an episode of a subset. The video has its first `max_steps` steps, or all of them."""
    data = open_runs(read_runs(path), need_frames=False).subset(subset)
    try:
        episode = data.episodes[number]
    except IndexError as error:
        raise UserError(str(error)) from None
    video = full_path(
        output or f"{Path(data.environment.game).name}_episode_{number % data.num_episodes}.gif"
    )
    steps = min(len(episode), max_steps or len(episode))
    limit = 1 + steps * data.environment.frame_skip
    frames = itertools.islice(resimulate(episode), limit)

    def screens() -> Iterator[Array]:
        for done, frame in enumerate(frames):
            progress(done / limit, "rendering")
            yield frame.rgb

    write_video(screens(), video)
    return Rendered(video, steps, episode.raw_return, float(data.returns.mean()))
