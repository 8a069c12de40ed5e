"""Writes finished episodes as a shard and its sidecar."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

import numpy as np

from batch_rl.storage.compression import compress, crc32_of_member
from batch_rl.storage.episode import RAM_BYTES, EpisodeLog
from batch_rl.storage.files import atomic_write
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, ShardInfo
from batch_rl.storage.npy import checksum, npy_bytes, npy_header, write_archive
from batch_rl.storage.shard import UNLISTED
from batch_rl.system.arrays import Array


def write_shard(
    folder: RunFolder,
    spec: EnvironmentSpec,
    index: int,
    first_row: int,
    rows: int,
    stream: Iterable[EpisodeLog],
    *,
    running_checksums: bool = True,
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
    sidecar, tables = _sidecar(episodes), {"block_size": frames.block_sizes}
    if running_checksums:
        tables["running_checksum"] = np.array(frames.running_checksums, np.uint32)
    with atomic_write(folder, folder.sidecar(index)) as file:
        write_archive(file, {**sidecar, **tables}, compress=True)
    return shard_info(index, first_row, frames.checksum, {**arrays, **sidecar})


def shard_info(index: int, first_row: int, frames_checksum: int, arrays: Mapping[str, Array]) -> ShardInfo:
    """Returns the manifest's entry for the shard that has these arrays in its small files and its sidecar."""
    checksums = {name: checksum(values) for name, values in arrays.items() if name not in UNLISTED}
    return ShardInfo(
        index=index,
        first_row=first_row,
        rows=len(arrays["raw_reward"]),
        steps=int(arrays["episode_length"].sum()),
        episodes=len(arrays["episode_length"]),
        mean_return=float(arrays["episode_return"].mean()),
        checksums={"observation": frames_checksum, **checksums},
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
        self.running_checksums: list[int] = []  # After each episode.

    def add(self, episode: EpisodeLog) -> None:
        for block in episode.blocks:
            self._sizes.append(self._file.write(block))
            self.checksum = crc32_of_member(block, self.checksum)
        self.running_checksums.append(self.checksum)

    @property
    def block_sizes(self) -> Array:
        """The compressed size in bytes of each gzip member, beginning with the header's."""
        return np.array(self._sizes, np.uint32)


def implied_arrays(spec: EnvironmentSpec, episode_rows: Array, raw_rewards: Array) -> dict[str, Array]:
    """Returns the arrays of the four small files that follow from a shard's sidecar."""
    rows, terminal = len(raw_rewards), np.zeros(len(raw_rewards), np.uint8)
    terminal[np.cumsum(episode_rows) - 1] = 1
    return {
        "reward": np.clip(raw_rewards, -1, 1) if spec.clip_rewards else raw_rewards,
        "terminal": terminal,
        "add_count": np.array(rows, np.int64),
        # The rows that Dopamine must not sample, which are those around its buffer's write position.
        "invalid_range": np.arange(rows - 1, rows + spec.stack_size, dtype=np.int64),
    }


def _padded(episodes: Sequence[EpisodeLog], name: str, dtype: type) -> Array:
    padding: Array = np.zeros(episodes[0].spec.stack_size - 1, dtype)
    return np.concatenate([part for e in episodes for part in (padding, np.asarray(getattr(e, name), dtype))])


def _episode_rows(episodes: Sequence[EpisodeLog]) -> Array:
    return np.array([episode.length + episode.spec.stack_size - 1 for episode in episodes], np.int64)


def _row_arrays(episodes: Sequence[EpisodeLog]) -> dict[str, Array]:
    raw_rewards = _padded(episodes, "raw_rewards", np.float32)
    implied = implied_arrays(episodes[0].spec, _episode_rows(episodes), raw_rewards)
    return {"action": _padded(episodes, "actions", np.int32), **implied}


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
