"""Writes finished episodes as a shard and its sidecar."""

import copy
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
from deflate import crc32

from batch_rl.storage.episode import RAM_BYTES, EpisodeLog, compress
from batch_rl.storage.files import atomic_write
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, ShardInfo
from batch_rl.storage.npy import checksum, npy_bytes, npy_header, write_archive
from batch_rl.system.arrays import Array


def write_shard(
    folder: RunFolder,
    spec: EnvironmentSpec,
    index: int,
    first_row: int,
    rows: int,
    stream: Iterable[EpisodeLog],
) -> ShardInfo:
    """Writes a shard's files, and returns its entry for the manifest. It keeps no episode's frames in memory.

    The observation file begins with its number of `rows`, so the caller must know that beforehand.
    """
    episodes = []
    with atomic_write(folder, folder.shard_file("observation", index)) as file:
        frames = FramesWriter(file, frames_header(spec, rows))
        for episode in stream:
            frames.add(episode)
            episodes.append(copy.copy(episode))
            episodes[-1].blocks = []
    arrays = _row_arrays(episodes)
    for name, values in arrays.items():
        with atomic_write(folder, folder.shard_file(name, index)) as file:
            file.write(compress(npy_bytes(values)))
    sidecar = _sidecar(episodes)
    with atomic_write(folder, folder.sidecar(index)) as file:
        # Block sizes have no checksum in the manifest: another libdeflate may rebuild the same frames
        # into other sizes, and a wrong size cannot pass the blocks' own CRCs.
        write_archive(file, {**sidecar, "block_size": frames.block_sizes}, compress=True)
    checksums = {name: checksum(values) for name, values in {**arrays, **sidecar}.items()}
    return ShardInfo(
        index=index,
        first_row=first_row,
        rows=len(arrays["action"]),
        steps=sum(episode.length for episode in episodes),
        episodes=len(episodes),
        mean_return=float(sidecar["episode_return"].mean()),
        checksums={"observation": frames.checksum, **checksums},
    )


def count_rows(episodes: Sequence[EpisodeLog]) -> int:
    return int(_episode_rows(episodes).sum())


def frames_header(spec: EnvironmentSpec, rows: int) -> bytes:
    return npy_header((rows, *spec.observation_shape), spec.observation_dtype)


class FramesWriter:
    """Writes an observation file: the header, and then each episode's blocks as they are."""

    def __init__(self, file: BinaryIO, header: bytes):
        self._file = file
        self._sizes = [file.write(compress(header))]
        self.checksum = 0

    def add(self, episode: EpisodeLog) -> None:
        for index, block in enumerate(episode.blocks):
            self._sizes.append(self._file.write(block))
            self.checksum = crc32(episode.block(index), self.checksum)

    @property
    def block_sizes(self) -> Array:
        """The compressed size in bytes of each gzip member, beginning with the header's."""
        return np.array(self._sizes, np.uint32)


def invalid_range(rows: int, stack_size: int) -> Array:
    """Returns the rows that Dopamine must not sample, which are those around its buffer's write position."""
    return np.arange(rows - 1, rows + stack_size, dtype=np.int64)


def _padded(episodes: Sequence[EpisodeLog], name: str, dtype: type) -> Array:
    padding: Array = np.zeros(episodes[0].spec.stack_size - 1, dtype)
    return np.concatenate([part for e in episodes for part in (padding, np.asarray(getattr(e, name), dtype))])


def _episode_rows(episodes: Sequence[EpisodeLog]) -> Array:
    return np.array([episode.length + episode.spec.stack_size - 1 for episode in episodes], np.int64)


def _row_arrays(episodes: Sequence[EpisodeLog]) -> dict[str, Array]:
    ends = np.cumsum(_episode_rows(episodes))
    rows = int(ends[-1])
    terminal = np.zeros(rows, np.uint8)
    terminal[ends - 1] = 1
    return {
        "action": _padded(episodes, "actions", np.int32),
        "reward": _padded(episodes, "rewards", np.float32),
        "terminal": terminal,
        "add_count": np.array(rows, np.int64),
        "invalid_range": invalid_range(rows, episodes[0].spec.stack_size),
    }


def _sidecar(episodes: Sequence[EpisodeLog]) -> dict[str, Array]:
    spec = episodes[0].spec
    lengths = np.array([episode.length for episode in episodes], np.int64)
    finals = np.frombuffer(b"".join(episode.last_frame() for episode in episodes), spec.observation_dtype)
    sidecar = {
        "raw_reward": _padded(episodes, "raw_rewards", np.float32),
        "action_probability": _padded(episodes, "probabilities", np.float32),
        "stuck_frames": _padded(episodes, "stuck_frames", np.uint8),
        "episode_first_row": np.cumsum(_episode_rows(episodes)) - lengths,
        "episode_length": lengths,
        "episode_return": np.array([episode.raw_return for episode in episodes], np.float64),
        "episode_truncated": np.array([episode.truncated for episode in episodes], np.bool_),
        "episode_emulator": np.array([episode.emulator for episode in episodes], np.int32),
        "final_frame": finals.reshape(len(episodes), *spec.observation_shape),
        "start_state": np.frombuffer(b"".join(episode.start for episode in episodes), np.uint8),
        "start_state_offset": np.cumsum([0, *(len(episode.start) for episode in episodes)], dtype=np.int64),
    }
    if spec.noop_max:
        sidecar["episode_noops"] = np.array([episode.noops for episode in episodes], np.int32)
    if all(episode.lives for episode in episodes):
        sidecar["lives"] = np.concatenate([episode.lives for episode in episodes])
    if all(episode.ram for episode in episodes):
        sidecar["ram"] = np.frombuffer(b"".join(e.ram for e in episodes), np.uint8).reshape(-1, RAM_BYTES)
    return sidecar
