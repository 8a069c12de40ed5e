"""Shards that are stored without their frames, as in a compact export and in the catalogue.

An episode's frames are made when they are first needed, by playing it again, and are kept in the cache.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar, advance, expect_steps
from batch_rl.errors import UserError
from batch_rl.frames.blocks import BlockFile
from batch_rl.playback.cache import CACHE, ShardCache, cache_root
from batch_rl.playback.checks import checked
from batch_rl.storage.compression import Buffer, CompressionError
from batch_rl.storage.episode import count_blocks
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, Run, ShardInfo
from batch_rl.storage.shard import Shard, read_member
from batch_rl.system.arrays import Array
from batch_rl.system.machine import spare_memory

if TYPE_CHECKING:
    from batch_rl.playback.replayer import Replayer

_QUIET_STEPS = 30_000  # Fewer frames than this are made without a word.


class _Frames(NamedTuple):
    """One episode's frames: its blocks, followed by the size of each as a uint32."""

    contents: Array | None  # If they are kept in memory.
    offsets: Array
    file: BlockFile


class CompactShard(Shard):
    """A shard whose frames are read from the cache. Any that it lacks are made on the spot."""

    def __init__(self, folder: RunFolder, manifest: Manifest, info: ShardInfo):
        super().__init__(folder, manifest, info)
        self.cache = ShardCache(self)
        self._frames: dict[int, _Frames] = {}  # Of the episodes that have been found, by their number.

    def lacking(self, numbers: Iterable[int]) -> list[int]:
        """Looks for these episodes' frames, and returns the numbers of those that have yet to be made."""
        return [number for number in numbers if number not in self._frames and not self._find(number)]

    def _find(self, number: int, *, in_memory: bool = False) -> bool:
        if data := self.cache.read(_name(number)):
            self._take(number, data, in_memory)
        return bool(data)

    def keep(self, number: int, blocks: Sequence[Buffer]) -> None:
        """Saves an episode's frames in the cache or, if its disk is full, keeps them in memory."""
        data = b"".join([*blocks, np.array(list(map(len, blocks)), "<u4").data])
        if not (is_saved := self.cache.write(_name(number), data)):
            full = f"The cache {cache_root()} has no room for the data's frames"
            fix = f"Free some space, or set {CACHE} to another folder."
            if spare_memory() < 10 * len(data):
                raise UserError(f"{full}, and nor has the memory. {fix}")
            warnings.warn(
                f"{full}. They are kept in memory, and must be made again next time. {fix}", stacklevel=1
            )
        self._take(number, data, in_memory=not is_saved)

    def _take(self, number: int, data: bytes, in_memory: bool) -> None:
        count = count_blocks(self.episode_rows.item(number))
        offsets = np.concatenate([[0], np.frombuffer(data[-4 * count :], "<u4").cumsum(dtype=np.int64)])
        if len(offsets) != count + 1 or offsets[-1] != len(data) - 4 * count:  # Native code relies on this.
            raise UserError(f"{self.cache.path(_name(number))} is not of this data. Delete it.")
        contents = np.frombuffer(data, np.uint8) if in_memory else None
        source = self.cache.path(_name(number)) if contents is None else contents
        file = BlockFile(source, offsets, self._first_of_each, self.episode_rows, np.zeros(count, np.uint16))
        self._frames[number] = _Frames(contents, offsets, file)

    @functools.cached_property
    def _first_of_each(self) -> Array:
        return np.zeros(self.info.episodes, np.int64)

    def _frames_of(self, number: int) -> _Frames:
        while not (frames := self._frames.get(number)):
            make_frames({self: [number]})
        return frames

    def block_file(self, episode: int) -> BlockFile:
        return self._frames_of(episode).file

    def read_block(self, episode: int, index: int) -> Buffer:
        try:
            return self._read_block(episode, index)
        except (OSError, ValueError, CompressionError):
            # The cache has changed, perhaps in other episodes too.
            used = [number for number, frames in self._frames.copy().items() if frames.contents is None]
            for number in used:
                self._frames.pop(number, None)
            make_frames({self: used})
        return self._read_block(episode, index)

    def _read_block(self, episode: int, index: int) -> Buffer:
        frames = self._frames_of(episode)
        source = self.cache.path(_name(episode)) if frames.contents is None else frames.contents
        return read_member(source, frames.offsets, index, self.block_bytes(episode, index))

    def preloaded_bytes(self) -> int:
        return sum(frames.offsets.item(-1) for frames in self._frames.values())

    def preload(self) -> None:
        """Reads all that sampling needs of the episodes whose frames have been asked for."""
        _ = self.actions, self.rewards, self.final_frames
        for number in list(self._frames):
            self._find(number, in_memory=True)

    def unloaded(self) -> "CompactShard":
        other = CompactShard(self.folder, self.manifest, self.info)
        other.cache, other._frames = self.cache, self._frames
        return other


def _name(episode: int) -> str:
    return f"frames.{episode}"


def make_frames(
    wanted: Mapping[CompactShard, Collection[int]], check: Callable[[], None] = lambda: None
) -> None:
    """Makes the frames that these episodes of these shards lack, on all cores. It calls `check` now and then."""
    lacking = {shard: numbers for shard in wanted if (numbers := shard.lacking(wanted[shard]))}
    if not lacking:
        return
    from batch_rl.playback.replayer import replay_each  # Loads ALE.

    def make(replayer: "Replayer") -> None:
        _make(
            replayer, {shard: lacking[shard] for shard in lacking if shard.folder == replayer.folder}, check
        )

    steps = sum(_steps(shard, numbers) for shard, numbers in lacking.items())
    if steps >= _QUIET_STEPS:
        say(
            f"Making the frames of {steps:,} steps. They are kept in {cache_root()} for next time.",
            error=True,
        )
    with ProgressBar():
        expect_steps(steps)
        list(replay_each(list({shard.folder: shard.manifest for shard in lacking}.items()), make))


def steps_not_in_cache(run: Run) -> int:
    shards = (CompactShard(*run, info) for info in run[1].shards)
    return sum(_steps(shard, shard.lacking(range(shard.info.episodes))) for shard in shards)


def _steps(shard: Shard, numbers: Sequence[int]) -> int:
    return int(shard.table.length[list(numbers)].sum())


def _make(replayer: "Replayer", lacking: Mapping[CompactShard, list[int]], check: Callable[[], None]) -> None:
    """Makes the frames of one run. Processes that ask at once share the work, shard by shard."""
    claims = {shard: contextlib.ExitStack() for shard in lacking}
    taken_by_others = []

    def still_lacking(shard: CompactShard) -> Iterator[tuple[Shard, list[int]]]:
        numbers = shard.lacking(lacking[shard])
        advance(_steps(shard, lacking[shard]) - _steps(shard, numbers), skipped=True)
        if numbers:
            yield shard, numbers
        else:
            claims[shard].close()

    def unclaimed() -> Iterator[tuple[Shard, list[int]]]:
        for shard, claim in claims.items():
            if shard.cache.claim(claim):
                yield from still_lacking(shard)
            else:
                claim.close()
                taken_by_others.append(shard)

    def play(wanted: Iterator[tuple[Shard, list[int]]]) -> None:
        for shard, played in replayer.play(wanted):
            assert isinstance(shard, CompactShard)
            episodes = checked(shard, played)
            # Without the episodes' own checksums, the shard's comes last, and nothing is kept before it.
            for number, log in episodes if shard.running_checksums else list(episodes):
                shard.keep(number, log.blocks)
                advance(log.length)
                check()
            claims[shard].close()

    def on_wait() -> None:
        replayer.check_wanted()
        check()

    with contextlib.ExitStack() as stack:
        for claim in claims.values():
            stack.enter_context(claim)
        play(unclaimed())
        for shard in taken_by_others:
            shard.cache.wait_for_claim(claims[shard], on_wait)
            play(still_lacking(shard))
