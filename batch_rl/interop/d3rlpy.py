"""Episodes in the form that d3rlpy takes. Needs d3rlpy, but neither JAX nor an emulator."""

import math
from typing import Any

import numpy as np

from batch_rl.console.wording import format_bytes
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.errors import UserError, require
from batch_rl.storage.manifest import is_in_colour
from batch_rl.system.machine import usable_memory

__all__ = ["to_episodes"]


def to_episodes(data: Dataset) -> list[Any]:
    """Loads a dataset into memory as a list with one `d3rlpy.dataset.Episode` per episode.

    Example:
        episodes = to_episodes(batch_rl.open_dataset("data/Pong/1").subset("1%"))
        picker = d3rlpy.dataset.FrameStackTransitionPicker(4)
        buffer = d3rlpy.dataset.create_infinite_replay_buffer(episodes, transition_picker=picker)

    Args:
        data: the result of `open_dataset`. Atari takes 7 kB of memory a step. More than fits is refused.

    Returns:
        The episodes. Their observations are single frames, (T, 1 or 3, height, width), which the picker above
        stacks. Actions and rewards are (T, 1). T is the number of steps, plus one if the episode timed out.
    """
    spec = data.environment
    frame_bytes = math.prod(spec.observation_shape) * np.dtype(spec.observation_dtype).itemsize
    needed, free = (data.num_steps + data.num_episodes) * frame_bytes, usable_memory()
    if needed > free:
        share = np.format_float_positional(50 * free / needed, 1, fractional=False, trim="-")
        raise UserError(
            f"d3rlpy would keep {format_bytes(needed)} of frames in memory, and {format_bytes(free)} is free. Pass "
            f"a part, such as data.subset('{share}%')."
        )
    episode_type = require("d3rlpy.dataset", "d3rlpy").Episode
    step_index(data).make_frames()
    episodes = []
    for episode in data.episodes:
        # d3rlpy learns nothing from the last row of an episode that timed out, so that row is the final frame.
        extra = int(episode.truncated)
        frames = episode.observations[: len(episode) + extra]
        if is_in_colour(data.environment):
            frames = np.moveaxis(frames, -1, 1)
        episodes.append(
            episode_type(
                observations=frames[:, None] if frames.ndim == 3 else frames,
                actions=np.pad(episode.actions, (0, extra))[:, None],
                rewards=np.pad(episode.rewards, (0, extra))[:, None],
                terminated=not episode.truncated,
            )
        )
    return episodes
