"""The *window*: the newest steps of an online run, from which its batches are drawn.

A window copies no frames. It points to the same compressed episodes that become shards, and sees them grow as they
are played. A *tick* is one step of every emulator, and a step's *number* is `tick * num_envs + emulator`. Both count
from the start of the run, so a window that is rebuilt from shards samples exactly as the live one did.
"""

import abc
import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batch_rl.envs.board import Board
from batch_rl.replay.source import BatchSource
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.storage.episode import STEP, TERMINAL, TRUNCATED, EpisodeLog
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array

Played = EpisodeLog | StoredEpisode  # An episode of this process, or one from before the run resumed.


class Piece(NamedTuple):
    """The part of one episode that lies within a range of ticks."""

    emulator: int
    episode: Played
    steps: range  # The steps' indices in the episode.
    rows: slice  # Their ticks, counted from the start of the range.


class Window(BatchSource, abc.ABC):
    """Follows the play, and keeps the episodes that cover its last `size` ticks.

    Call `begin` or `restore`, then `follow`, and then `end_tick` after each tick. A subclass says when updates fall
    due, and draws.
    """

    ticks_per_round: float  # For how long the weights stay the same.

    def __init__(self, num_envs: int, size: int):
        self.num_envs, self.size = num_envs, size
        self.tick = 0  # How many ticks have finished.
        self._episodes: list[list[Played]] = [[] for _ in range(num_envs)]
        self._first_ticks: list[list[int]] = [[] for _ in range(num_envs)]
        self._lost_lives: list[int] = []  # The sorted numbers of the steps that end a return but not a game.
        self._oldest = 0  # The first tick that every emulator has.
        # The steps of the ticks in `_tabled`, as (ticks, num_envs) with rows to spare.
        self._table, self._tabled = np.zeros((0, num_envs), STEP), range(0)

    @abc.abstractmethod
    def updates_due(self) -> Sequence[int]:
        """Returns, for each update that falls due in the tick under way, how many steps the run then has."""

    @abc.abstractmethod
    def updates_after(self, due: Sequence[int]) -> int:
        """Returns how many batches of the round after `due` can be drawn ahead."""

    @property
    def steps(self) -> int:
        return self.tick * self.num_envs

    @property
    def ticks(self) -> range:
        return range(max(self._oldest, self.tick - self.size), self.tick)

    def begin(self, episodes: Iterable[EpisodeLog]) -> None:
        """Adds episodes that have yet to take a step."""
        for episode in episodes:
            self._add(episode.emulator, episode, self.tick)

    def follow(self, board: Board, lives_end_returns: bool) -> None:
        """Names the board from which it takes the steps of later ticks."""
        self._board, self._lives_end_returns = board, lives_end_returns

    def end_tick(self, begun: Sequence[EpisodeLog] = ()) -> None:
        """Counts the board's newest tick, given the episodes that have begun after it."""
        self.tick += 1
        if begun or self._board.frames.is_full(self._board.tick):
            self.catch_up()
            self.begin(begun)

    def catch_up(self) -> None:
        """Takes the ticks that it lacks from the board. In a large window, few draws need them."""
        if count := self.tick - self._tabled.stop:
            board = self._board
            self._take(board.slots.last(count, board.tick), board.frames.last(count, board.tick))

    def _take(self, slots: Array, frames: Array) -> None:
        """Adds the newest ticks. Both arrays are (ticks, emulators), and no episode ends before their last."""
        first = self._tabled.stop
        if self.tick - self._tabled.start > len(self._table):
            self._move_table(min(first, self.ticks.start))
        self._tabled = range(self._tabled.start, self.tick)
        self._table[first - self._tabled.start : len(self._tabled)] = slots["step"]
        if self._lives_end_returns and len(lost := np.flatnonzero(slots["lost_life"])):
            self._lose_lives((first * self.num_envs + lost).tolist())

    def _move_table(self, first: int) -> None:
        """Replaces the table with one that begins at tick `first`, and has room for more than those so far."""
        kept = self._table[first - self._tabled.start : len(self._tabled)]
        self._table = np.zeros(((self.tick - first) * 9 // 8 + 1, self.num_envs), STEP)
        self._table[: len(kept)], self._tabled = kept, range(first, self._tabled.stop)

    def _lose_lives(self, numbers: list[int]) -> None:
        self._lost_lives += numbers
        # What a checkpoint holds must not depend on when the window caught up.
        expired = (numbers[-1] // self.num_envs - self.size) * self.num_envs
        del self._lost_lives[: bisect.bisect_left(self._lost_lives, expired)]
        first = self._tabled.start * self.num_envs
        self._table.ravel()["ending"][[number - first for number in numbers if number >= first]] = TERMINAL

    def read_steps(self, numbers: Array) -> Array:
        """Returns the STEP of each of the steps that have these numbers. It must have caught up with them."""
        return self._table.take(numbers - self._tabled.start * self.num_envs)

    def _add(self, emulator: int, episode: Played, first_tick: int) -> None:
        """Adds an emulator's next episode, and lets go of those that have left the window."""
        episodes, first_ticks = self._episodes[emulator], self._first_ticks[emulator]
        episodes.append(episode)
        first_ticks.append(first_tick)
        expired = max(0, bisect.bisect_right(first_ticks, first_tick - self.size) - 1)
        del episodes[:expired], first_ticks[:expired]
        self._oldest = max(self._oldest, first_ticks[0])

    def find(self, numbers: Array) -> tuple[list[Played], Array]:
        """Returns the episode of each of these steps, and the step's index in it."""
        episodes, steps = [], []
        for number in numbers.tolist():
            tick, emulator = divmod(number, self.num_envs)
            first_ticks = self._first_ticks[emulator]
            place = bisect.bisect_right(first_ticks, tick) - 1
            episodes.append(self._episodes[emulator][place])
            steps.append(tick - first_ticks[place])
        return episodes, np.array(steps)

    @property
    def newest_episodes(self) -> list[Played]:
        return [episodes[-1] for episodes in self._episodes]

    def pieces(self, ticks: range) -> Iterator[Piece]:
        """Yields pieces of episodes that cover these ticks, one emulator after another and oldest first."""
        for emulator, first_ticks in enumerate(self._first_ticks):
            first = bisect.bisect_right(first_ticks, ticks.start) - 1
            for place in range(first, bisect.bisect_left(first_ticks, ticks.stop)):
                episode, began = self._episodes[emulator][place], first_ticks[place]
                start, stop = max(began, ticks.start), min([*first_ticks[place + 1 : place + 2], ticks.stop])
                rows = slice(start - ticks.start, stop - ticks.start)
                yield Piece(emulator, episode, range(start - began, stop - began), rows)

    def arrays(self) -> dict[str, Array]:
        """Returns the arrays that a checkpoint must hold to restore this source. The steps are in the shards."""
        ticks, emulators = np.divmod(self._lost_lives, self.num_envs)
        return {"replay/lost_lives": np.stack([emulators, ticks], axis=1)} if self._lost_lives else {}

    def restore(self, checkpoint: Checkpoint, playing: Sequence[EpisodeLog]) -> None:
        """Fills the window from the newest shards. `playing` has each emulator's episode as the run resumes it."""
        tick = checkpoint.record.tick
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
        self.fill(map(reversed, newest_first), tick)
        dropped = dropped_steps(checkpoint, playing)
        saved = checkpoint.saved.arrays.get("replay/lost_lives", ())
        numbers = sorted(
            int((lost + dropped[emulator]) * self.num_envs + emulator) for emulator, lost in saved
        )
        if numbers := [number for number in numbers if number < self.steps]:
            self._lose_lives(numbers)

    def fill(self, played: Iterable[Iterable[tuple[Played, int]]], tick: int) -> None:
        """Fills an empty window up to `tick`, from each emulator's episodes and the ticks at which they began."""
        self.tick = tick
        for emulator, episodes in enumerate(played):
            for episode, first_tick in episodes:
                self._add(emulator, episode, first_tick)
        self._move_table(self.ticks.start)
        self._tabled = self.ticks
        actions, rewards, endings = self._table["action"], self._table["reward"], self._table["ending"]
        for emulator, episode, steps, rows in self.pieces(self.ticks):
            actions[rows, emulator] = episode.actions[steps.start : steps.stop]
            rewards[rows, emulator] = episode.rewards[steps.start : steps.stop]
            if episode.ended and steps.stop == episode.length:
                endings[rows.stop - 1, emulator] = TRUNCATED if episode.truncated else TERMINAL


def dropped_steps(checkpoint: Checkpoint, playing: Sequence[EpisodeLog]) -> list[int]:
    """Returns how many steps of each emulator's unfinished episode were dropped when the run resumed.

    They are dropped if the version of ale-py has changed. The emulator's earlier steps then move that many
    ticks later, to close the gap.
    """
    return [len(checkpoint.saved.arrays.get(f"playing/{e.emulator}/actions", ())) - e.length for e in playing]
