"""Plays a logged episode again, and saves its screens as a GIF or an MP4, a frame at a time."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from batch_rl.console.progress import progress
from batch_rl.dataset.reader import open_runs, read_runs
from batch_rl.errors import UserError, require
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.files import output_file
from batch_rl.system.arrays import Array
from batch_rl.tools._resimulate import resimulate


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
    game = Path(data.environment.game).name
    video = full_path(output or f"{game}_episode_{number % data.num_episodes}.gif")
    if not (write := {".gif": _write_gif, ".mp4": _write_mp4}.get(video.suffix.lower())):
        raise UserError(f"{video} must end in .gif or .mp4.")
    steps = min(len(episode), max_steps or len(episode))
    limit = 1 + steps * data.environment.frame_skip
    frames = itertools.islice(resimulate(episode), limit)

    def screens() -> Iterator[Array]:
        for done, frame in enumerate(frames):
            progress(done / limit, "rendering")
            yield frame.rgb

    with output_file(video) as temporary:
        write(screens(), temporary)
    return Rendered(video, steps, episode.raw_return, float(data.returns.mean()))


def _write_gif(screens: Iterator[Array], path: Path) -> None:
    # Every third screen: GIF counts in hundredths of a second, and an odd stride shows sprites that flicker.
    # Pillow's `save` would hold the whole episode in memory, so the frames are written one by one.
    previous = None
    with path.open("wb") as file:
        for screen in itertools.islice(screens, 0, None, 3):
            left, top, right, bottom = 0, 0, screen.shape[1], screen.shape[0]
            if previous is None:
                file.writelines(GifImagePlugin.getheader(_indexed(screen), info={"loop": 0})[0])
            else:
                changed = Image.fromarray((screen != previous).any(axis=2)).getbbox()
                left, top, right, bottom = changed or (0, 0, 1, 1)
            patch = _indexed(screen[top:bottom, left:right])
            file.writelines(GifImagePlugin.getdata(patch, (left, top), duration=50, include_color_table=True))
            previous = screen
        file.write(b";")


def _indexed(rgb: Array) -> Image.Image:
    """Converts a screen to a palette image. No colour is lost, since the console has at most 128."""
    colours, indices = np.unique(rgb @ np.array([1 << 16, 1 << 8, 1]), return_inverse=True)
    image = Image.fromarray(indices.reshape(rgb.shape[:2]).astype(np.uint8))
    image.putpalette((colours[:, None] >> [16, 8, 0]).astype(np.uint8).tobytes())
    return image


def _write_mp4(screens: Iterator[Array], path: Path) -> None:
    ffmpeg = require("imageio_ffmpeg", "video")
    first = next(screens)
    # The size is doubled, since H.264 as players accept it keeps colour at half the resolution.
    options = ["-vf", "scale=2*iw:2*ih:flags=neighbor"]
    writer = ffmpeg.write_frames(
        str(path), first.shape[1::-1], fps=60, quality=8, macro_block_size=1, output_params=options
    )
    writer.send(None)
    try:
        for screen in itertools.chain([first], screens):
            writer.send(screen)
    finally:
        writer.close()
