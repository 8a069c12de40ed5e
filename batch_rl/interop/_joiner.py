"""Cuts the rows of old shards into whole episodes, and counts what it mends and drops."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batch_rl.console.progress import progress
from batch_rl.errors import UserError
from batch_rl.interop._files_2019 import OTHER_DATA
from batch_rl.interop._order_2019 import OrderedShard
from batch_rl.storage.appender import Appender
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.manifest import NUM_ALE_ACTIONS, EnvironmentSpec, Manifest
from batch_rl.system.arrays import Array


@dataclass
class ImportReport:
    manifest: Manifest
    source: str  # What kind of shards were read.
    mended_rows: int = 0
    stale_rows: int = 0
    padding_rows: int = 0
    partial_rows: int = 0  # Of episodes whose start or end is not in the source.
    joined_episodes: int = 0
    gaps: list[int] = dataclasses.field(default_factory=list)  # The shard that follows each gap in the rows.


class Joiner:
    """Cuts the stream of rows into episodes. Each goes to the shard in which it ends."""

    def __init__(self, spec: EnvironmentSpec, report: ImportReport):
        self._spec, self._report = spec, report
        self._padding = spec.stack_size - 1
        self._next_row = 0  # The row of the stream after the last shard's.
        self._aligned = True  # Whether the start of the current episode has been seen.
        self._seen = 0  # Its rows so far, padding included.
        self._episode: EpisodeLog | None = None
        self._waiting = (0, 0.0)  # The action and reward of the last row, whose next frame is yet to come.

    def drop_unfinished(self) -> None:
        self._report.partial_rows += self._seen
        self._seen, self._episode = 0, None

    def write(self, appender: Appender, shard: OrderedShard) -> None:
        report, number = self._report, shard.scan.number
        if not shard.continues:
            self.drop_unfinished()
            self._aligned = shard.begins
            report.gaps += [number] if shard.first_row != self._next_row else []
        self._next_row = shard.end_row
        report.mended_rows += shard.leads
        report.stale_rows += shard.scan.rows - len(shard)
        ends = np.flatnonzero(shard.scan.terminal[shard.file_rows()]) + 1
        start = -self._seen if self._aligned else int(ends[0]) if len(ends) else 0
        episodes = self._episodes(shard)
        if len(ends) and ends[-1] > start:
            report.joined_episodes += start < 0
            rows, first_row = int(ends[-1] - start), shard.first_row + start
            report.manifest = appender.write(episodes, rows=rows, index=number, first_row=first_row)
            appender.manifest = report.manifest  # It is saved once, when all the shards are written.
        else:
            list(episodes)

    def _episodes(self, shard: OrderedShard) -> Iterator[EpisodeLog]:
        scan, order = shard.scan, shard.file_rows()
        columns = (scan.column("action"), scan.column("reward"), scan.terminal, scan.blank)
        rows = zip(
            itertools.count(), shard.frames(self._spec), *(column[order].tolist() for column in columns)
        )
        for row, frame, action, reward, terminal, blank in rows:
            if row % 4096 == 0:
                progress(row / len(order), f"writing shard {scan.number}")
            self._seen += 1
            if not self._aligned:
                if terminal:
                    self.drop_unfinished()
                    self._aligned = True
            elif self._seen <= self._padding:
                if terminal or not blank:
                    raise _not_2019(
                        shard,
                        row,
                        f"should be an episode's blank padding. This import needs {self._padding} blank frames "
                        f"before each episode, as Dopamine writes them. {OTHER_DATA}",
                    )
            elif not (0 <= action < self._spec.num_actions and action == int(action)):
                raise _not_2019(shard, row, _unknown_action(action, self._spec))
            elif not abs(reward) <= (1 if self._spec.clip_rewards else np.finfo(np.float32).max):
                raise _not_2019(
                    shard, row, f"has the reward {reward}, which is not clipped to [-1, 1]. {OTHER_DATA}"
                )
            elif episode := self._add(frame, int(action), reward, terminal):
                yield episode

    def _add(self, frame: Array, action: int, reward: float, terminal: bool) -> EpisodeLog | None:
        """Adds a row to the current episode. Returns the episode if this row ends it."""
        episode = self._episode
        if episode is None:
            self._episode = episode = EpisodeLog(self._spec, frame)
        else:
            episode.add_step(*self._waiting, frame)
        self._waiting = action, reward
        if not terminal:
            return None
        episode.add_step(action, reward, frame, ended=True)  # The final frame is lost: the last one repeats.
        self._report.padding_rows += self._padding
        self._seen, self._episode = 0, None
        return episode


def _unknown_action(action: float, spec: EnvironmentSpec) -> str:
    problem = f"has the action {action}, which {spec.game} lacks: its actions are 0-{spec.num_actions - 1}."
    if action in range(NUM_ALE_ACTIONS):
        return f"{problem} So these shards are of another game, or of the console's 18 actions. Check --game."
    return f"{problem} No Atari game has it. {OTHER_DATA}"


def _not_2019(shard: OrderedShard, row: int, problem: str) -> UserError:
    return UserError(
        f"Row {shard.file_rows()[row]:,} of shard {shard.scan.number} in {shard.scan.folder} {problem} "
        "Nothing was imported."
    )
