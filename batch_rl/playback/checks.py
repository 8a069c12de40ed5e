"""Checks that episodes, as they were played again, are those that a shard holds."""

import functools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from batch_rl.errors import UserError
from batch_rl.storage.compression import crc32_of_member
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.shard import Shard, StoredEpisode

Log = TypeVar("Log", bound=EpisodeLog)


def difference(log: EpisodeLog, stored: StoredEpisode, *, frames: bool = False) -> str | None:
    """Names what differs between an episode as played and as stored, if anything does.

    It reads the stored frames only with `frames`. Otherwise it has their checksum, unless an older release logged them.
    """
    if (log.length, log.ended, log.truncated) != (stored.length, True, stored.truncated):
        return "ends"
    if not np.array_equal(log.raw_rewards, stored.shard.raw_rewards[stored.span]):
        return "rewards"
    if (lives := stored.per_frame("lives")) is not None and not np.array_equal(log.lives, lives):
        return "lives"
    blocks = range(len(log.blocks) if frames else 0)
    if log.last_frame() != stored.last_frame() or any(log.block(i) != stored.block(i) for i in blocks):
        return "frames"
    sums, number = stored.shard.running_checksums, stored.number
    if sums and _checksum(log, sums[number - 1] if number else 0) != sums[number]:
        return "frames"
    return None


def _checksum(log: EpisodeLog, running: int) -> int:
    return functools.reduce(lambda crc, block: crc32_of_member(block, crc), log.blocks, running)


class NotReproduced(UserError):
    """The emulator plays something other than what was logged."""

    def __init__(self, shard: Shard, what: str):
        super().__init__(
            f"The emulator does not reproduce shard {shard.info.index} of {shard.folder.root}: {what} differ. Nothing "
            f"wrong was kept. Install the ale-py version that made it, {shard.platform.versions.get('ale-py')}."
        )


def checked(
    shard: Shard, played: Iterable[tuple[int, Log]], *, frames: bool = False
) -> Iterator[tuple[int, Log]]:
    """Yields numbered episodes of a shard in order, or raises NotReproduced for the first that differs.

    If they are all that the shard has, it ends by checking their frames against the manifest.
    """
    crc = count = 0
    for number, log in played:
        if what := difference(log, StoredEpisode(shard, number), frames=frames):
            raise NotReproduced(shard, f"the {what} of episode {number}")
        crc = shard.running_checksums[number] if shard.running_checksums else _checksum(log, crc)
        count += 1
        yield number, log
    if count == shard.info.episodes and crc != shard.info.checksums["observation"]:
        raise NotReproduced(shard, "the frames")
