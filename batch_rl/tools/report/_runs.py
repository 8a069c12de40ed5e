"""What a report reads from each run: its curves, its data's returns, and a sample of its episodes."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import Manifest, is_in_colour, read_manifest
from batch_rl.dataset.shard import Shard, StoredEpisode
from batch_rl.runs.metrics import Record, read_metrics
from batch_rl.system.arrays import Array

SAMPLED_SHARDS = 12  # Episodes and actions are read from this many shards, spread over the run.
_NEVER_CLIPPED = ("Freeway", "IceHockey", "Pong", "Tennis")  # Their only rewards are 1 and -1.


class Point(NamedTuple):
    iteration: int
    steps: int
    value: float


@dataclass(frozen=True, eq=False)
class RunSummary:
    folder: RunFolder
    manifest: Manifest
    metrics: list[Record]

    @property
    def game(self) -> str:
        return self.manifest.environment.game

    @property
    def offline(self) -> bool:
        return self.manifest.source is not None

    @property
    def data(self) -> dict[str, Any]:
        """The manifest's record of the fixed data that the run learned from. It is empty if there was none."""
        return self.manifest.fixed_data or {}

    @property
    def iterations(self) -> int:
        """How many iterations are done. A run may have been stopped after saving its last, while it evaluated that."""
        awaited = self.manifest.settings.get("Runner.evaluation_steps", "0") != "0"
        reported = self.metrics[-1]["iteration"] + 1 if self.metrics else 0
        return reported if awaited else self.manifest.iterations

    @property
    def finished(self) -> bool:
        return self.iterations >= (self.manifest.planned_iterations or 0)

    @functools.cached_property
    def data_family(self) -> str:
        """The folders of its fixed data, without their game and seed. It is empty if there is none."""
        return " and ".join(sorted({family(entry["path"], self.game) for entry in self.data.get("runs", ())}))

    def points(self, key: str) -> list[Point]:
        """A metric, in each iteration that has it."""
        points = [Point(r["iteration"], r["steps"], r[key]) for r in self.metrics if r.get(key) is not None]
        if key == "train_return" and not points:  # Imported data, or a user's own, has no metrics.
            shards = self.manifest.shards
            ends = np.cumsum([shard.steps for shard in shards]).tolist()
            points = [Point(s.index, end, s.mean_return) for s, end in zip(shards, ends, strict=True)]
        return points

    def position(self, point: Point, axis: str) -> float:
        """Where a point lies on an axis of "steps" or of "updates"."""
        period = int(self.manifest.settings.get("Agent.update_period", 1)) if axis == "updates" else 1
        return point.steps / period

    def last(self, key: str) -> float | None:
        points = self.points(key)
        return points[-1].value if points else None

    @property
    def score_metric(self) -> str:
        """The metric that it is judged by. An online run that was never evaluated has its training returns."""
        evaluated = any(record.get("eval_return") is not None for record in self.metrics)
        return "eval_return" if evaluated or self.offline else "train_return"

    @property
    def scores(self) -> list[Point]:
        """The mean score of its whole games, by iteration."""
        return [] if self._is_clipped(self.manifest.agent) else self.points(self.score_metric)

    @property
    def fixed_data_return(self) -> float | None:
        """The mean return of the fixed data's episodes, in the game that this run plays."""
        return self.data.get("played_game_return", self.data.get("mean_return"))

    @property
    def data_return(self) -> float | None:
        """The mean return of the episodes that this run logged or, offline, learned from."""
        if shards := self.manifest.shards:
            return float(np.average([s.mean_return for s in shards], weights=[s.episodes for s in shards]))
        return self.fixed_data_return

    @property
    def clipped_data(self) -> bool:
        """Whether the fixed data's returns are sums of clipped rewards, and so are no scores."""
        return any(self._is_clipped(run["agent"]) for run in self.data.get("runs", ()))

    def _is_clipped(self, agent: str) -> bool:
        return (
            agent == "imported" and self.manifest.environment.clip_rewards and self.game not in _NEVER_CLIPPED
        )


def family(path: str | Path, game: str) -> str:
    """A run's path without its game and seed, which the runs of one experiment share: `a/cql` for `a/cql/Pong/1`."""
    parts = list(Path(path).parts)
    if parts[-1].endswith(".npz"):  # A policy file stands for its run.
        del parts[-2 if parts[-2:-1] == ["policies"] else -1 :]
    parts[-1] = re.sub(r"^(run)?[-_]?\d+$|[-_]?seed[-_=]?\d+", "", parts[-1], flags=re.I)
    name = re.escape(game.replace("/", "_"))
    return str(
        Path(*(re.sub(f"(?<![a-z]){name}(?![a-z])", "", part, flags=re.I).strip("-_") for part in parts))
    )


def axis_for(runs: Iterable[RunSummary]) -> str:
    """What the curves of these runs are drawn against. Offline runs take no steps of their own."""
    return "updates" if all(run.offline for run in runs) else "steps"


def read_run(folder: RunFolder) -> RunSummary:
    manifest = read_manifest(folder)
    records = [record for record in read_metrics(folder) if record["iteration"] < manifest.iterations]
    return RunSummary(folder, manifest, records)


class Play(NamedTuple):
    """A sample of what an online run logged."""

    returns: Array  # Per episode.
    lengths: Array
    action_counts: Array
    frames: list[Array]  # From early to late.


def read_play(run: RunSummary) -> Play:
    manifest = run.manifest
    spec, count = manifest.environment, len(manifest.shards)
    chosen = np.linspace(0, count - 1, min(count, SAMPLED_SHARDS)).round().astype(int)
    shards = [Shard(run.folder, manifest, manifest.shards[i]) for i in chosen]
    action_counts = np.zeros(spec.num_actions, np.int64)
    for shard in shards:
        action_counts += np.bincount(shard.actions, minlength=spec.num_actions)
        action_counts[0] -= shard.info.rows - shard.info.steps  # Padding rows hold action 0.
    frames = []
    is_picture = (
        len(spec.observation_shape) == 2 or is_in_colour(spec)
    ) and spec.observation_dtype == "uint8"
    for place in np.linspace(0, len(shards), 6, endpoint=False) if is_picture and shards else ():
        shard = shards[int(place)]
        if shard.frames_path.exists():  # A compact copy has none.
            episode = StoredEpisode(shard, int(place % 1 * shard.info.episodes))
            frames.append(episode.rows(spec.stack_size - 1 + episode.length * 2 // 3, 1)[0])
    return Play(
        returns=np.concatenate([[], *(shard.table.raw_return for shard in shards)]),
        lengths=np.concatenate([[], *(shard.table.length for shard in shards)]),
        action_counts=action_counts,
        frames=frames,
    )
