"""Scores every run, and compares the experiments across games. The tables, figures and page all show this."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from batch_rl.system.arrays import Array
from batch_rl.tools.report._experiments import find_experiments, group_by
from batch_rl.tools.report._options import REFERENCES, Evaluation
from batch_rl.tools.report._runs import Point, RunSummary, axis_for
from batch_rl.tools.report._scales import Scale, scale_for
from batch_rl.tools.report._statistics import AGGREGATES, Estimate, Scores, improvement

_CURVE_POINTS = 20


class Result(NamedTuple):
    run: RunSummary
    label: str  # Of its experiment.
    score: Point | None
    scale: Scale

    @property
    def normalised(self) -> float | None:
        return None if self.score is None or self.scale.problem else self.scale.normalise(self.score.value)


class Comparison:
    def __init__(
        self,
        runs: Sequence[RunSummary],
        normalize: str | None,
        evaluation: Evaluation,
        on_progress: Callable[[float], None] = lambda share: None,
    ):
        """Without `normalize`, offline runs are measured against their data, and online runs against humans."""
        self.normalize = normalize or ("data" if any(run.offline for run in runs) else "human")
        self.evaluation = evaluation
        self.experiments = find_experiments(runs)
        self.labels = [experiment.label for experiment in self.experiments]
        self.games = sorted({run.game for run in runs})
        self.axis_name = axis_for(runs)
        labels = {run: experiment.label for experiment in self.experiments for run in experiment.runs}
        self.results: list[Result] = []  # In the order of `runs`.
        for run in runs:
            on_progress(len(self.results) / len(runs))  # A scale may need a game to be played.
            score = evaluation.pick(run.scores)
            scale = scale_for(run, self.normalize) if score else Scale()
            self.results.append(Result(run, labels[run], score, scale))
        self._cells = group_by(self.results, lambda result: (result.label, result.run.game))
        self.scores: dict[str, Scores] = {}  # Of the experiments that have any normalised score.
        for seed, label in enumerate(self.labels):
            counted = self.counted(label)
            by_game = {
                game: [r.scale.normalise(r.score.value) for r in counted[game] if r.score] for game in counted
            }
            if by_game:
                self.scores[label] = Scores(by_game, seed)

    @property
    def method(self) -> str:
        """What the numbers are, in two sentences."""
        return (
            f"A run's score is {self.evaluation.description}. Across games, scores are normalised so that random "
            f"play is 0 and {REFERENCES[self.normalize]} is 1."
        )

    def cell(self, label: str, game: str) -> list[Result]:
        """One experiment's runs on one game."""
        return self._cells.get((label, game), [])

    def counted(self, label: str) -> dict[str, list[Result]]:
        """By game, an experiment's runs that have a normalised score."""
        cells = {game: [r for r in self.cell(label, game) if r.normalised is not None] for game in self.games}
        return {game: results for game, results in cells.items() if results}

    @functools.cached_property
    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        """By the aggregate's name, and then by experiment."""
        return {name: {label: s.aggregate(name) for label, s in self.scores.items()} for name in AGGREGATES}

    @functools.cached_property
    def thresholds(self) -> Array:
        """The scores at which profiles are drawn. They skip the outer 5% of runs, as a few games dwarf the rest."""
        pooled = np.concatenate([runs for scores in self.scores.values() for runs in scores.by_game.values()])
        low = min(0, np.quantile(pooled, 0.05, method="lower"))
        high = max(1, np.quantile(pooled, 0.95, method="higher"))
        margin = (high - low) / 50
        return np.linspace(low - margin, high + margin, 105)

    @functools.cached_property
    def profiles(self) -> dict[str, list[Estimate]]:
        return {label: scores.profile(self.thresholds) for label, scores in self.scores.items()}

    @functools.cached_property
    def improvements(self) -> dict[tuple[str, str], Estimate]:
        """The probability that the first experiment of each pair beats the second, in both orders."""
        found = {}
        for first, second in itertools.combinations(self.scores, 2):
            if chance := improvement(self.scores[first], self.scores[second]):
                found[first, second] = chance
                low, high = (None if end is None else 1 - end for end in chance[1:])
                found[second, first] = Estimate(1 - chance.value, high, low)
        return found

    @functools.cached_property
    def iqm_curves(self) -> dict[str, list[tuple[float, Estimate]]]:
        """Each experiment's IQM against `axis_name`, at some of the iterations in which all its runs have a score."""
        curves = {}
        for seed, label in enumerate(self.scores):
            counted = self.counted(label)
            results = list(itertools.chain(*counted.values()))
            points = {r.run: {point.iteration: point for point in r.run.scores} for r in results}
            shared = sorted(set.intersection(*map(set, points.values())))
            places = np.linspace(0, len(shared) - 1, min(len(shared), _CURVE_POINTS)).round().astype(int)
            curve = []
            for iteration in (shared[place] for place in places):
                by_game = {
                    game: [r.scale.normalise(points[r.run][iteration].value) for r in runs]
                    for game, runs in counted.items()
                }
                position = np.mean([run.position(points[run][iteration], self.axis_name) for run in points])
                curve.append((float(position), Scores(by_game, seed).aggregate("iqm")))
            curves[label] = curve
        return curves
