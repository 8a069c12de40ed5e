"""Scores every run, and compares the experiments across games. The tables, figures and page all show this."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from batch_rl.report._experiments import find_experiments
from batch_rl.report._options import REFERENCES, Evaluation
from batch_rl.report._results import Result, score_experiment
from batch_rl.report._runs import RunSummary, axis_for, group_by
from batch_rl.report._scales import Scale, scale_for
from batch_rl.report._statistics import AGGREGATES, Estimate, Scores, improvement
from batch_rl.system.arrays import Array

_CURVE_POINTS = 20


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
        self.experiments = find_experiments(runs, by_length=not evaluation.is_fixed)
        self.labels = [experiment.label for experiment in self.experiments]
        self.games = sorted({run.game for run in runs})
        self.axis_name = axis_for(runs)
        scored = {
            r.run: r for experiment in self.experiments for r in score_experiment(experiment, evaluation)
        }
        self.scales: dict[str, Scale] = {}  # By game.
        played = sorted({run.game for run in runs if scored[run].score})
        for game in played:
            on_progress(len(self.scales) / len(played))  # A scale may need a game to be played.
            own = [
                run for run in runs if run.game == game
            ]  # Runs with no score yet count, so that it holds still.
            scale = self.scales[game] = scale_for(own, self.normalize)
            scored |= {
                run: scored[run]._replace(scale=scale.applied_to(run)) for run in own if scored[run].score
            }
        self.results = [scored[run] for run in runs]
        self._cells = group_by(self.results, lambda result: (result.label, result.run.game))
        self.scores: dict[str, Scores] = {}  # Of the experiments that have any normalised score.
        for seed, label in enumerate(self.labels):
            counted = self.counted(label)
            if counted:
                normalised = {
                    game: [r.scale.normalise(r.score.value) for r in counted[game] if r.score]
                    for game in counted
                }
                self.scores[label] = Scores(normalised, seed)

    @property
    def method(self) -> str:
        """What the numbers are, in two or three sentences."""
        return (
            f"A run's score is {self.evaluation.description}. Across games, scores are normalised so that random "
            f"play is 0 and {REFERENCES[self.normalize]} is 1."
        ) + (
            " Where a game's data differ, the best sets the scale for all."
            if self.games_of_several_data
            else ""
        )

    @property
    def games_of_several_data(self) -> list[str]:
        """The games in which some run is measured against other data than its own."""
        scaled = (r for r in self.results if r.normalised is not None and r.scale.data)
        return sorted({r.run.game for r in scaled if r.run.data and r.run.data_kind != r.scale.data})

    def cell(self, label: str, game: str) -> list[Result]:
        """One experiment's runs on one game."""
        return self._cells.get((label, game), [])

    def averaged(self, label: str, game: str) -> list[Result]:
        """The runs whose mean is an experiment's score on a game."""
        return [result for result in self.cell(label, game) if result.averaged]

    def counted(self, label: str) -> dict[str, list[Result]]:
        """By game, the runs in an experiment's aggregates. Unfinished games count only while none has finished."""
        results = [r for game in self.games for r in self.averaged(label, game) if r.normalised is not None]
        return group_by([r for r in results if r.final] or results, lambda result: result.run.game)

    def is_final(self, label: str) -> bool:
        """Whether an experiment's aggregates are from the end of training."""
        return all(results[0].final for results in self.counted(label).values())

    @functools.cached_property
    def groups(self) -> dict[str, str]:
        """A letter for each finished experiment that has aggregates. Only those of one letter may be ranked.

        They have the same games, and were evaluated alike.
        """
        finished = filter(self.is_final, self.scores)
        alike = group_by(finished, lambda label: frozenset(self._conditions(label).items())).values()
        return {
            label: chr(ord("A") + number % 26) * (1 + number // 26)
            for number, labels in enumerate(alike)
            for label in labels
        }

    @property
    def has_groups(self) -> bool:
        return len(set(self.groups.values())) > 1

    def marked(self, label: str) -> str:
        """An experiment's label as it stands beside its aggregates: with its group, or with * if it is unfinished."""
        if label not in self.groups:
            return f"{label}*"
        return f"{label} [{self.groups[label]}]" if self.has_groups else label

    def _conditions(self, label: str) -> dict[str, tuple[str, ...]]:
        return {game: results[0].conditions for game, results in self.counted(label).items()}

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
        """The probability that the first experiment of each pair beats the second, in both orders.

        It is over the games that both have, so a pair needs only to be finished, and evaluated alike on those.
        """
        found, conditions = {}, {label: self._conditions(label) for label in self.groups}
        for first, second in itertools.combinations(conditions, 2):
            ours, theirs = conditions[first], conditions[second]
            alike = all(ours[game] == theirs[game] for game in ours.keys() & theirs.keys())
            if alike and (chance := improvement(self.scores[first], self.scores[second])):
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
            points = {r.run: {point.iteration: point for point in r.points} for r in results}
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
