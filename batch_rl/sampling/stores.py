"""Frame stores for compressed frames: in shards' files, in preloaded shards, and in episodes that are being logged."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from batch_rl.frames.blocks import BLOCK_ROWS, BlockFile, BlockRead
from batch_rl.sampling.shards import Shards
from batch_rl.storage.episode import BlockEpisode, EpisodeLog
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.storage.shard import StoredEpisode
from batch_rl.system.arrays import Array, aligned_empty


class Fetch(NamedTuple):
    """B windows of W frames, which have been asked for and not yet read."""

    frames: Array  # (B, W, *frame)
    fill: Callable[
        [int, int], None
    ]  # Reads the windows from a start up to a stop. Threads may call it at once.

    def result(self) -> Array:
        self.fill(0, len(self.frames))
        return self.frames


class FrameStore(Protocol):
    """Where a dataset's frames are. A store knows nothing of steps, stacks or returns."""

    def fetch(self, shards: Array, episodes: Array, numbers: Array) -> Fetch:
        """Asks for the frames with these `numbers` (B, W), from each of B episodes of these shards."""


class ShardStore(NamedTuple):
    """Inflates frames from the shards' files, or from memory where a shard has been preloaded."""

    shards: Shards

    def fetch(self, shards: Array, episodes: Array, numbers: Array) -> Fetch:
        opened = list(map(self.shards.open, shards.tolist()))
        files = [shard.block_file for shard in opened]
        return _fetch(
            self.shards.spec, files, episodes, numbers, lambda i: StoredEpisode(opened[i], episodes.item(i))
        )


def fetch_from_episodes(episodes: Sequence[EpisodeLog | StoredEpisode], numbers: Array) -> Fetch:
    """Asks for the frames with these `numbers` (B, W), from each of B episodes. They may still be growing."""
    # The logs' blocks are separate objects, so those that are needed are joined into one file in memory.
    members: list[bytes | bytearray] = []
    first_blocks, rows, stored = [], [], {}
    blocks = numbers // BLOCK_ROWS
    for i, (episode, low, high) in enumerate(
        zip(episodes, blocks[:, 0].tolist(), blocks[:, -1].tolist(), strict=True)
    ):
        first_blocks.append(len(members) - low)
        if isinstance(episode, EpisodeLog):
            rows.append(episode.compressed_rows)
            members += episode.blocks[low : high + 1]
        else:
            rows.append(0)
            stored[i] = episode
    contents, offsets = (
        np.frombuffer(bytearray().join(members), np.uint8),
        np.array([0, *map(len, members)]).cumsum(),
    )
    files = [BlockFile(contents, offsets, np.array(first_blocks), np.array(rows), None)] * len(episodes)
    in_file = np.arange(len(episodes))
    for i, episode in stored.items():
        files[i], in_file[i] = episode.shard.block_file, episode.number
    return _fetch(episodes[0].spec, files, in_file, numbers, episodes.__getitem__)


def _fetch(
    spec: EnvironmentSpec,
    files: Sequence[BlockFile],
    episodes: Array,
    numbers: Array,
    episode_of: Callable[[int], BlockEpisode],
) -> Fetch:
    frames = aligned_empty((*numbers.shape, *spec.observation_shape), spec.observation_dtype)
    read = BlockRead(files, episodes, numbers, frames)

    def fill(start: int, stop: int) -> None:
        # Plain code reads what is left: final frames, blocks that are still filling, and damage, which it names.
        for window, lacking in read.run(start, stop):
            frames[window, lacking] = episode_of(window).take(numbers[window, lacking])

    return Fetch(frames, fill)
