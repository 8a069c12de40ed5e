"""The *window*: the newest steps of each emulator, from which the online batch sources draw.

A window copies no frames. It points to the same compressed episodes that become shards, and sees them grow as
they are played. A step is addressed by its emulator and its *tick*, which counts that emulator's steps from the
start of the run. A window that is rebuilt from shards therefore samples exactly as the live one did.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.sampling.plan import STEP, TERMINAL, TRUNCATED
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array

Played = EpisodeLog | StoredEpisode  # An episode of this process, or one from before the run resumed.


class Piece(NamedTuple):
    """The part of one episode that lies within a range of ticks."""

    emulator: int
    episode: Played
    steps: range  # The steps' indices in the episode.
    ticks: Array  # The tick of each of those steps.
    lost_life: Array  # Per step: whether the learner's return ends with it, though the game may go on.


class Window:
    """The episodes that cover the last `size` ticks of each of `num_envs` emulators."""

    def __init__(self, num_envs: int, ticks: int):
        self.num_envs, self.size = num_envs, ticks
        self._episodes: list[list[Played]] = [[] for _ in range(num_envs)]
        self._first_ticks: list[list[int]] = [[] for _ in range(num_envs)]
        # For each emulator, the ticks at which it lost a life.
        self._lost_lives: list[list[int]] = [[] for _ in range(num_envs)]
        self._oldest = 0  # The first tick that every emulator has.
        # The steps of the ticks in `tabled`, as (ticks, num_envs) with rows to spare. Only `read_steps` needs them.
        self._table, self.tabled = np.zeros((0, num_envs), STEP), range(0)

    def add(self, emulator: int, episode: Played, first_tick: int) -> None:
        """Adds an emulator's next episode, and lets go of those that have left the window."""
        episodes, first_ticks = self._episodes[emulator], self._first_ticks[emulator]
        episodes.append(episode)
        first_ticks.append(first_tick)
        expired = max(0, bisect.bisect_right(first_ticks, first_tick - self.size) - 1)
        del episodes[:expired], first_ticks[:expired]
        self._oldest = max(self._oldest, first_ticks[0])

    def lose_life(self, emulator: int, tick: int) -> None:
        """Marks the step at `tick` as terminal for the learner, though its episode goes on."""
        ticks = self._lost_lives[emulator]
        ticks.append(tick)
        del ticks[: bisect.bisect_right(ticks, tick - self.size)]

    @property
    def ticks(self) -> range:
        end = self._first_ticks[0][-1] + self._episodes[0][-1].length  # The emulators step together.
        return range(max(self._oldest, end - self.size), end)

    def find(self, emulators: Array, ticks: Array) -> tuple[list[Played], Array]:
        """Returns the episode of the step at each of these emulators and ticks, and the step's index in it."""
        episodes, steps = [], []
        for emulator, tick in zip(emulators.tolist(), ticks.tolist(), strict=True):
            first_ticks = self._first_ticks[emulator]
            number = bisect.bisect_right(first_ticks, tick) - 1
            episodes.append(self._episodes[emulator][number])
            steps.append(tick - first_ticks[number])
        return episodes, np.array(steps)

    def read_steps(self, emulators: Array, ticks: Array, count: int) -> Array:
        """Returns `count` steps from each of these emulators and ticks on, as (B, count) of STEP."""
        if ticks.max() + count > self.tabled.stop:  # In a large window, few draws need the newest steps.
            self._extend_table()
        first, width = self.tabled.start, self.num_envs
        later = np.arange(-first * width, (count - first) * width, width)
        return self._table.take((ticks * width + emulators)[:, None] + later)

    def _extend_table(self) -> None:
        ticks, first, stop = self.ticks, self.tabled.start, self.tabled.stop
        if ticks.stop - first > len(self._table):
            kept = self._table[ticks.start - first : stop - first]
            self._table, first = np.zeros((len(ticks) * 9 // 8 + 1, self.num_envs), STEP), ticks.start
            self._table[: len(kept)] = kept
        actions, rewards, endings = self._table["action"], self._table["reward"], self._table["ending"]
        for emulator, episode, steps, own_ticks, lost_life in self.pieces(
            range(max(stop, ticks.start), ticks.stop)
        ):
            row = own_ticks.item(0) - first
            place = slice(row, row + len(steps)), emulator
            actions[place] = episode.actions[steps.start : steps.stop]
            rewards[place] = episode.rewards[steps.start : steps.stop]
            if episode.ended and steps.stop == episode.length:
                endings[place][-1] = TRUNCATED if episode.truncated else TERMINAL
            endings[place][lost_life] = TERMINAL
        self.tabled = range(first, ticks.stop)

    def pieces(self, ticks: range) -> Iterator[Piece]:
        """Yields pieces of episodes that cover these ticks, one emulator after another and oldest first."""
        for emulator, (episodes, first_ticks, lost) in enumerate(
            zip(self._episodes, self._first_ticks, self._lost_lives, strict=True)
        ):
            first = bisect.bisect_right(first_ticks, ticks.start) - 1
            for number in range(first, bisect.bisect_left(first_ticks, ticks.stop)):
                episode, began = episodes[number], first_ticks[number]
                start, stop = max(began, ticks.start), min(began + episode.length, ticks.stop)
                lost_life = np.zeros(stop - start, np.bool_)
                for tick in lost[bisect.bisect_left(lost, start) : bisect.bisect_left(lost, stop)]:
                    lost_life[tick - start] = True
                yield Piece(
                    emulator, episode, range(start - began, stop - began), np.arange(start, stop), lost_life
                )

    def arrays(self) -> dict[str, Array]:
        """Returns the arrays that a checkpoint must hold to restore this source. The steps are in the shards."""
        lost = [(emulator, tick) for emulator, ticks in enumerate(self._lost_lives) for tick in ticks]
        return {"replay/lost_lives": np.array(lost, np.int64)} if lost else {}

    def restore(self, checkpoint: Checkpoint, playing: Sequence[EpisodeLog], tick: int) -> None:
        """Fills the window from the newest shards. `playing` has each emulator's episode as it is at `tick`."""
        newest_first: list[list[tuple[Played, int]]] = [[(e, tick - e.length)] for e in playing]

        def lacks_steps(emulator: int) -> bool:
            return newest_first[emulator][-1][1] > tick - self.size

        for info in reversed(checkpoint.manifest.shards):
            if not any(map(lacks_steps, range(self.num_envs))):
                break
            shard = Shard(checkpoint.folder, checkpoint.manifest, info)
            shard.preload()
            (emulators,) = shard.read_sidecar("episode_emulator")
            for number, emulator in reversed(list(enumerate(emulators.tolist()))):
                if lacks_steps(emulator):
                    stored, found = StoredEpisode(shard, number), newest_first[emulator]
                    found.append((stored, found[-1][1] - stored.length))
        for emulator, found in enumerate(newest_first):
            for episode, first_tick in reversed(found):
                self.add(emulator, episode, first_tick)
        dropped = dropped_steps(checkpoint, playing)
        for emulator, lost in checkpoint.saved.arrays.get("replay/lost_lives", ()):
            if (moved := int(lost + dropped[emulator])) < tick:
                self.lose_life(int(emulator), moved)


def dropped_steps(checkpoint: Checkpoint, playing: Sequence[EpisodeLog]) -> list[int]:
    """Returns how many steps of each emulator's unfinished episode were dropped when the run resumed.

    They are dropped if the version of ale-py has changed. The emulator's earlier steps then move that many
    ticks later, to close the gap.
    """
    return [len(checkpoint.saved.arrays.get(f"playing/{e.emulator}/actions", ())) - e.length for e in playing]
