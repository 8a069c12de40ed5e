"""What a report reads from each run: its curves, its evaluations, and its data's returns."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from batch_rl.agents.settings import Agent
from batch_rl.console.progress import progress
from batch_rl.console.wording import on_or_off
from batch_rl.envs.atari import STICKY_PROBABILITY
from batch_rl.envs.options import with_sticky_actions
from batch_rl.report._places import Places, find_places, public_settings, run_names
from batch_rl.runs.evaluations import KeptEvaluation, read_evaluations
from batch_rl.storage.copies import split_copies
from batch_rl.storage.discovery import SURVEY_DEPTH, PathLike, find_runs, named_folder, run_folders
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, read_manifest
from batch_rl.storage.metrics_file import Metrics, metric, read_metrics
from batch_rl.storage.provenance import FixedData

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

FULL_TIME_LIMIT = 27_000  # Steps, which the published scores allow a game.
_NEVER_CLIPPED = ("Freeway", "IceHockey", "Pong", "Tennis")  # Their only rewards are 1 and -1.


class Point(NamedTuple):
    iteration: int
    steps: int
    value: float


class Protocol(NamedTuple):
    """How the games behind a score were played."""

    epsilon: float | None  # None stands for the games of training, which include exploration.
    sticky_probability: float
    noop_max: int

    @property
    def phrases(self) -> tuple[str, str, str]:
        return (
            "training returns" if self.epsilon is None else f"epsilon {self.epsilon:g}",
            f"sticky actions {sticky_word(self.sticky_probability)}",
            f"up to {self.noop_max} no-ops" if self.noop_max else "no no-ops",
        )

    def __str__(self) -> str:
        return ", ".join(self.phrases)


class LaterEvaluation(NamedTuple):
    """All the games that `batch-rl evaluate` played with one iteration's policy, under one protocol."""

    protocol: Protocol
    point: Point
    returns: list[float]


@dataclass(frozen=True, eq=False)
class RunSummary:
    folder: RunFolder
    manifest: Manifest  # The paths in its settings are short.
    metrics: list[Metrics]
    name: str  # Its folder's short path.
    copies: list[str]  # Their names.
    places: Places
    kept: list[KeptEvaluation]
    refused: int  # How many files of evaluations are damaged, or scored other weights.

    @property
    def game(self) -> str:
        return self.manifest.environment.game

    @property
    def offline(self) -> bool:
        return self.manifest.offline

    @property
    def data(self) -> FixedData | None:
        """The manifest's record of the fixed data that the run learned from."""
        return self.manifest.fixed_data

    @property
    def iterations(self) -> int:
        """How many iterations are done. A run may have been stopped after saving its last, while it evaluated that."""
        awaited = self.manifest.settings.get("Runner.evaluation_steps", "0") != "0"
        reported = self.metrics[-1]["iteration"] + 1 if self.metrics else 0
        return reported if awaited else self.manifest.iterations

    @property
    def finished(self) -> bool:
        return self.iterations >= (self.manifest.planned_iterations or 0)

    @property
    def data_kind(self) -> str:
        """Its fixed data's folders and subset, as in "expert, last:10%"."""
        return ", ".join(filter(None, (self.places.data, self.data.subset))) if self.data else ""

    @property
    def changes_the_game(self) -> bool:
        """Whether it binds a setting with which it may be evaluated in another game than its data's."""
        settings = self.manifest.settings
        limit = settings.get("Runner.max_steps_per_episode", "None")
        capped = limit.isdecimal() and int(limit) < FULL_TIME_LIMIT
        varied = any(settings.get(f"Environment.{name}", "None") != "None" for name in ("mode", "difficulty"))
        return self.offline and (capped or varied)

    def points(self, key: str) -> list[Point]:
        """A metric, in each iteration that has it."""
        values = ((line, metric(line, key)) for line in self.metrics)
        points = [
            Point(line["iteration"], line["steps"], value) for line, value in values if value is not None
        ]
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
    def own_protocol(self) -> Protocol:
        """The protocol of the evaluations that it makes between iterations."""
        spec, settings = self.manifest.environment, self.manifest.settings
        noops = settings.get("Runner.eval_noop_max", "")
        noop_max = int(noops) if noops.isdecimal() else 0
        epsilon = float(settings.get("Agent.epsilon_eval", Agent.epsilon_eval))
        return Protocol(epsilon, spec.sticky_probability, noop_max or spec.noop_max)

    @functools.cached_property
    def later(self) -> list[LaterEvaluation]:
        """What `batch-rl evaluate` has kept, from early to late. Evaluations that differ only in seed are pooled."""
        later = []
        for (iteration, protocol), alike in sorted(group_by(self.kept, self._iteration_and_protocol).items()):
            # With one seed, a longer evaluation repeats the games of a shorter one.
            by_seed = {kept.seed: kept.returns for kept in sorted(alike, key=lambda kept: len(kept.returns))}
            returns = [score for _, scores in sorted(by_seed.items()) for score in scores]
            point = Point(iteration, self._steps_until(iteration), float(np.mean(returns)))
            later.append(LaterEvaluation(protocol, point, returns))
        return later

    @functools.cached_property
    def scores(self) -> dict[Protocol, list[Point]]:
        """The mean score of its whole games by iteration, under each protocol that it has been played with.

        A later evaluation never replaces one that the run made itself.
        """
        spec = self.manifest.environment
        found: dict[Protocol, dict[int, Point]] = collections.defaultdict(dict)
        for protocol, point, _ in self.later:
            found[protocol][point.iteration] = point
        for point in self.points("eval_return"):
            found[self.own_protocol][point.iteration] = point
        if not (self.offline or self._is_clipped(self.manifest.agent)):
            for point in self.points("train_return"):
                found[Protocol(None, spec.sticky_probability, spec.noop_max)][point.iteration] = point
        return {protocol: sorted(points.values()) for protocol, points in found.items()}

    @property
    def fixed_data_return(self) -> float | None:
        """The mean return of the fixed data's episodes, in the game that this run plays."""
        return self.data.played_game_return if self.data else None

    @property
    def data_return(self) -> float | None:
        """The mean return of the episodes that this run logged or, offline, learned from."""
        if shards := self.manifest.shards:
            return float(np.average([s.mean_return for s in shards], weights=[s.episodes for s in shards]))
        return self.fixed_data_return

    @property
    def clipped_data(self) -> bool:
        """Whether the fixed data's returns are sums of clipped rewards, and so are no scores."""
        return any(self._is_clipped(run.agent) for run in self.manifest.data_runs)

    def _iteration_and_protocol(self, kept: KeptEvaluation) -> tuple[int, Protocol]:
        spec = self.manifest.environment
        played = with_sticky_actions(spec, kept.sticky_actions if spec.kind == "atari" else None)
        return kept.iteration, Protocol(kept.epsilon, played.sticky_probability, kept.noop_max)

    def _steps_until(self, iteration: int) -> int:
        """How many steps it had trained for by the end of an iteration, whose line of metrics may be missing."""
        planned = (iteration + 1) * int(self.manifest.settings.get("Runner.training_steps", 0))
        return next((line["steps"] for line in self.metrics if line["iteration"] == iteration), planned)

    def _is_clipped(self, agent: str) -> bool:
        clips = self.manifest.environment.clip_rewards and self.game not in _NEVER_CLIPPED
        return clips and agent == "imported"


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def sticky_word(probability: float) -> str:
    return on_or_off(probability) if probability in (0, STICKY_PROBABILITY) else str(probability)


def axis_for(runs: Iterable[RunSummary]) -> str:
    """What the curves of these runs are drawn against. Offline runs take no steps of their own."""
    return "updates" if all(run.offline for run in runs) else "steps"


def read_runs(paths: Sequence[PathLike]) -> tuple[list[RunSummary], list[str]]:
    """Returns the runs under `paths`, and the names of the folders that the launcher made and no run has begun in.

    A run counts once however many copies it has, and gains the evaluations that were made in them.
    """
    named = [named_folder(path) for path in paths]
    runs, copies = split_copies(find_runs(named, SURVEY_DEPTH), same_scores=True)
    launched = dict.fromkeys(run for folder in named for run in run_folders(folder, SURVEY_DEPTH))
    unstarted = [run for run in launched if not run.manifest.exists()]
    names = run_names((run.root for run in (*dict(runs), *copies, *unstarted)), named)
    summaries: list[RunSummary] = []
    all_settings = public_settings([manifest for _, manifest in runs])
    for (folder, manifest), places, settings in zip(runs, find_places(runs), all_settings, strict=True):
        progress(len(summaries) / len(runs), "reading runs")
        lines = read_metrics(folder)
        records = [line for line in lines if "steps" in line and line["iteration"] < manifest.iterations]
        kept, refused = read_evaluations(folder, manifest, records)
        own_copies = [copy for copy, original in copies.items() if original == folder]
        for copy in own_copies:
            kept += read_evaluations(copy, read_manifest(copy), read_metrics(copy))[0]
        public = dataclasses.replace(manifest, settings=settings)
        name, *copy_names = (names[own.root] for own in (folder, *own_copies))
        summaries.append(RunSummary(folder, public, records, name, copy_names, places, kept, len(refused)))
    return summaries, [names[run.root] for run in unstarted]
