"""The index behind a `Dataset` and behind `Games`: which steps are selected, and where each one is stored."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from batch_rl.frames.tiles import NoRoom, check_room
from batch_rl.playback.compact import CompactShard, make_frames
from batch_rl.sampling.gather import Gather
from batch_rl.sampling.plan import consecutive, plan_transitions
from batch_rl.sampling.shards import Shards
from batch_rl.sampling.stores import FrameStore, ShardStore
from batch_rl.sampling.tile_store import TileStore, decode
from batch_rl.storage.manifest import NUM_ALE_ACTIONS
from batch_rl.system.arrays import Array
from batch_rl.system.machine import spare_memory

Preload = bool | Literal["decoded"]


class Ranges(NamedTuple):
    """Ranges of consecutive steps of one shard each, sorted by game. Each array has an entry per range.

    A range counts its steps from the start of `episode`, and may run on into later episodes. So a whole shard is one
    range, which the manifest alone describes. That matters where all games together have millions of episodes.
    """

    game: Array
    shard: Array
    episode: Array  # Within the shard.
    start: Array
    stop: Array


class Found(NamedTuple):
    """Where B steps are stored, and what follows each."""

    shard: Array
    episode: Array  # Within the shard.
    step: Array  # Within the episode.
    left: Array  # How many steps its range has from this one on.
    steps: Array  # (B, K) of STEP: this step and those after it.


class StepIndex:
    """Numbers the steps of some ranges from 0. A step's number is its *position*.

    With `ale_actions`, actions are given as ALE's 18 ids, and not as indices into each run's own action set.
    """

    def __init__(self, shards: Shards, ranges: Ranges, ale_actions: bool = False):
        self.shards, self.ranges, self._ale_actions = shards, ranges, ale_actions
        self.store: FrameStore = ShardStore(shards)
        self._steps = shards.steps
        self._ends = np.cumsum(ranges.stop - ranges.start, dtype=np.int64)
        self.num_steps = int(self._ends[-1])
        self._game_ends = self._ends[np.cumsum(np.bincount(ranges.game)) - 1]
        self.game_sizes = np.diff(self._game_ends, prepend=0)
        self._ale_ids = _ale_ids(shards) if ale_actions else None
        self._has_frames = not shards.is_compact.any()  # Whether none is left to make.
        self._made = range(0)  # The ranges that `make_frames_from` has last made in a row.

    def __reduce__(self) -> tuple[Any, ...]:
        return StepIndex, (self.shards, self.ranges, self._ale_actions)  # Frames in memory are not pickled.

    def narrowed(self, ranges: Ranges) -> "StepIndex":
        """Returns the index of some of these steps. It shares all that this one has read."""
        index = StepIndex(self.shards, ranges, self._ale_actions)
        index.store, index._steps, index._has_frames = self.store, self._steps, self._has_frames
        return index

    def make_frames(self, check: Callable[[], None] = lambda: None) -> None:
        """Makes the frames that the selected episodes of compact runs lack. It calls `check` now and then."""
        if not self._has_frames:
            make_frames(self._compact_episodes(self.ranges), check)
            self._has_frames = True

    def make_frames_from(self, first: int) -> None:
        """Makes any frames that this range lacks, and those of as many after it as it has just made before it.

        So one episode costs only its own time, and a loop over all of them soon uses every core.
        """

        def episodes(count: int) -> dict[CompactShard, list[int]]:
            return self._compact_episodes(Ranges(*(column[first : first + count] for column in self.ranges)))

        if not self._has_frames and any(shard.lacking(numbers) for shard, numbers in episodes(1).items()):
            start = self._made.start if first == self._made.stop else first
            make_frames(episodes(count := max(1, first - start)))
            self._made = range(start, first + count)

    def _compact_episodes(self, ranges: Ranges) -> dict[CompactShard, list[int]]:
        ranges = Ranges(*(column[self.shards.is_compact[ranges.shard]] for column in ranges))
        return {
            cast(CompactShard, self.shards.open(number)): np.flatnonzero(mask).tolist()
            for number, mask in self._episodes(ranges).items()
        }

    def draw(self, rng: np.random.Generator, count: int, shares: Array | None = None) -> Array:
        """Draws `count` positions uniformly, with replacement. With `shares`, each draws its game by those first."""
        if shares is None:
            return rng.integers(self.num_steps, size=count)
        games = rng.choice(len(shares), count, p=shares)
        return self._game_ends[games] - self.game_sizes[games] + rng.integers(self.game_sizes[games])

    def games_at(self, positions: Array) -> Array:
        return self._game_ends.searchsorted(positions, side="right").astype(np.int32)

    def find(self, positions: Array, count: int) -> Found:
        """Finds the steps at these positions, and reads up to `count` from each on, even past its range's end."""
        self.make_frames()
        ranges, rows = self.ranges, self._ends.searchsorted(positions, side="right")
        shards, left = ranges.shard[rows], self._ends[rows] - positions
        offsets = ranges.stop[rows] - left  # From the start of each range's first episode.
        episodes, firsts, steps = self._steps.read(shards, ranges.episode[rows], offsets, count)
        if self._ale_ids is not None:
            steps["action"] = self._ale_ids[self.shards.run_of[shards, None], steps["action"]]
        return Found(shards, episodes, firsts, left, steps)

    def gather(self, positions: Array, horizon: int, gamma: float) -> Gather:
        """Plans the transitions that begin at these positions, and asks the store for their frames."""
        found, stack = self.find(positions, horizon), self.shards.spec.stack_size
        plan = plan_transitions(found.steps, consecutive(found.step, stack), horizon, gamma)
        return Gather(plan, self.store.fetch(found.shard, found.episode, plan.frames))

    def load(self, preload: Preload, on_progress: Callable[[float], None]) -> str | None:
        """Keeps the frames in memory, as `preload` asks. If they do not fit, it returns a sentence that says so."""
        if preload:
            self.make_frames()
        try:
            if preload == "decoded":
                self.store = self.decode(spare_memory(), on_progress)
            elif preload:
                shards = [self.shards.open(number) for number in np.unique(self.ranges.shard).tolist()]
                check_room(sum(shard.preloaded_bytes() for shard in shards), spare_memory())
                for shard in shards:
                    shard.preload()
        except NoRoom as reason:
            instead = "decoded" if preload == "decoded" else "preloaded"
            return f"The data is read from its files, and not {instead}, since {reason}."
        return None

    def decode(
        self, budget: float, on_progress: Callable[[float], None], must_repeat: bool = False
    ) -> TileStore:
        """Returns the selected episodes' frames as tiles, and keeps their steps. See `decode` for the arguments."""
        self.make_frames()
        masks = self._episodes(self.ranges)
        wanted = [masks.get(n, np.zeros(info.episodes, np.bool_)) for n, info in enumerate(self.shards.infos)]
        store, self._steps = decode(self.shards, wanted, budget, on_progress, must_repeat)
        return store

    def _episodes(self, ranges: Ranges) -> dict[int, Array]:
        """Returns, for each shard that has one of these ranges, a mask of the episodes that they reach into."""
        # For each shard, how many steps come before each episode, and how many there are in all.
        bounds = {
            n: np.cumsum([0, *self.shards.open(n).table.length]) for n in np.unique(ranges.shard).tolist()
        }
        masks = {number: np.zeros(len(own) - 1, np.bool_) for number, own in bounds.items()}
        for shard, first, stop in zip(ranges.shard.tolist(), ranges.episode, ranges.stop, strict=True):
            masks[shard][first : bounds[shard].searchsorted(bounds[shard][first] + stop)] = True
        return masks


def _ale_ids(shards: Shards) -> Array:
    """Returns ALE's id for each action of each run, as (runs, 18)."""
    ids = np.zeros((len(shards.runs), NUM_ALE_ACTIONS), np.int32)
    for row, (_, manifest) in zip(ids, shards.runs, strict=True):
        row[: manifest.environment.num_actions] = manifest.environment.action_ids
    return ids
