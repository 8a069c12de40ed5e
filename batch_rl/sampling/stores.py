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
    """B examples of W frames, which have been asked for and not yet read."""

    frames: Array  # (B, W, *frame)
    # Reads the examples from a start up to a stop. Several threads may call it at once.
    fill: Callable[[int, int], None]

    def result(self) -> Array:
        self.fill(0, len(self.frames))
        return self.frames


class FrameStore(Protocol):
    """Where a dataset's frames are. A store knows nothing of steps, stacks or returns."""

    def fetch(self, shards: Array, episodes: Array, numbers: Array) -> Fetch:
        """Asks for the frames with these `numbers` (B, W), from each of B episodes of these shards."""

    def rows(self, shard: int, episode: StoredEpisode, first: int, count: int) -> Array:
        """Returns `count` consecutive frames of one episode of this shard, from number `first` on."""


class ShardStore(NamedTuple):
    """Inflates frames from the shards' files, or from memory where a shard has been preloaded."""

    shards: Shards

    def fetch(self, shards: Array, episodes: Array, numbers: Array) -> Fetch:
        opened = list(map(self.shards.open, shards.tolist()))
        spec, own = self.shards.spec, episodes.tolist()
        files = [shard.block_file(episode) for shard, episode in zip(opened, own, strict=True)]
        return _fetch(spec, files, episodes, numbers, lambda i: StoredEpisode(opened[i], own[i]))

    def rows(self, shard: int, episode: StoredEpisode, first: int, count: int) -> Array:
        return episode.rows(first, count)


def fetch_from_episodes(episodes: Sequence[EpisodeLog | StoredEpisode], numbers: Array) -> Fetch:
    """Asks for the frames with these `numbers` (B, W), from each of B episodes. They may still be growing."""
    # The logs' blocks are separate objects, so those that are needed are joined into one file in memory.
    members: list[bytes | bytearray] = []
    first_blocks, rows, stored = [], [], {}
    lows, highs = (numbers[:, 0] // BLOCK_ROWS).tolist(), (numbers[:, -1] // BLOCK_ROWS).tolist()
    for i, (episode, low, high) in enumerate(zip(episodes, lows, highs, strict=True)):
        first_blocks.append(len(members) - low)
        if isinstance(episode, EpisodeLog):
            rows.append(episode.compressed_rows)
            members += episode.blocks[low : high + 1]
        else:
            rows.append(0)
            stored[i] = episode
    contents = np.frombuffer(bytearray().join(members), np.uint8)
    offsets = np.array([0, *map(len, members)]).cumsum()
    files = [BlockFile(contents, offsets, np.array(first_blocks), np.array(rows), None)] * len(episodes)
    in_file = np.arange(len(episodes))
    for i, episode in stored.items():
        files[i], in_file[i] = episode.shard.block_file(episode.number), episode.number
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
        # Plain code reads the examples with a final frame, a block that is still filling, or damage, which it names.
        for example in read.run(start, stop):
            episode_of(example).take(numbers[example].tolist(), frames[example])

    return Fetch(frames, fill)
