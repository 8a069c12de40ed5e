"""Scores every run, and compares the experiments across games. The tables, figures and page all show this."""

import functools
import itertools
from collections.abc import Sequence

from batch_rl.console.progress import tracked
from batch_rl.report._experiments import Experiment, find_experiments
from batch_rl.report._results import Evaluation, Result, score_experiment
from batch_rl.report._runs import RunSummary, axis_for, group_by
from batch_rl.report._scales import REFERENCES, Scale, scale_for
from batch_rl.report._statistics import AGGREGATES, Estimate, Scores, improvement


class ScoredExperiment:
    """An experiment with its runs' results. Each of its dicts is by game, in alphabetical order."""

    def __init__(self, number: int, experiment: Experiment, results: Sequence[Result]):
        self.number = number  # Its place in the report, which picks its colour and seeds its bootstrap.
        self.label, self.facts = experiment.label, experiment.facts
        self.results = _by_game(results)
        averaged = [result for result in results if result.averaged]
        self.averaged = _by_game(averaged)  # The runs whose mean is its score on a game.
        # The runs in its aggregates. Unfinished games count only while none has finished.
        normalised = [result for result in averaged if result.normalised is not None]
        final = [result for result in normalised if result.final]
        self.counted = _by_game(final or normalised)
        self.is_final = bool(final)
        self.conditions = {game: own[0].conditions for game, own in self.counted.items()}
        by_game = {game: [r.scale.normalise(r.value) for r in own] for game, own in self.counted.items()}
        self.scores = Scores(by_game, number)
        self.aggregates = {name: self.scores.aggregate(name) for name in AGGREGATES if self.counted}


def _by_game(results: Sequence[Result]) -> dict[str, list[Result]]:
    return dict(sorted(group_by(results, lambda result: result.run.game).items()))


class Comparison:
    """Without `normalize`, offline runs are measured against their data, and online runs against humans."""

    def __init__(self, runs: Sequence[RunSummary], normalize: str | None, evaluation: Evaluation):
        self.normalize = normalize or ("data" if any(run.offline for run in runs) else "human")
        self.evaluation = evaluation
        self.games = sorted({run.game for run in runs})
        self.axis = axis_for(runs)
        experiments = find_experiments(runs, by_length=not evaluation.is_fixed)
        results = {r.run: r for experiment in experiments for r in score_experiment(experiment, evaluation)}
        self.scales: dict[str, Scale] = {}  # By game.
        played = sorted({run.game for run in runs if results[run].score})
        for game in tracked(played, "scoring runs"):  # A scale may need a game to be played.
            # Runs with no score yet count too, so that the scale holds still while they train.
            self.scales[game] = scale_for([run for run in runs if run.game == game], self.normalize)
        for run in runs:
            if results[run].score:
                results[run] = results[run]._replace(scale=self.scales[run.game].applied_to(run))
        self.results = [results[run] for run in runs]
        self.experiments = [
            ScoredExperiment(number, experiment, [results[run] for run in experiment.runs])
            for number, experiment in enumerate(experiments)
        ]
        self.aggregated = [experiment for experiment in self.experiments if experiment.aggregates]
        # Only finished experiments with the same games, which were evaluated alike, may be ranked.
        finished = (experiment for experiment in self.experiments if experiment.is_final)
        alike = group_by(finished, lambda experiment: tuple(experiment.conditions.items())).values()
        self.groups = {experiment: _letter(n) for n, group in enumerate(alike) for experiment in group}
        self.has_groups = len(alike) > 1

    @property
    def method(self) -> str:
        """What the numbers are, in two or three sentences."""
        text = (
            f"A run's score is {self.evaluation.description}. Across games, scores are normalised so that random "
            f"play is 0 and {REFERENCES[self.normalize]} is 1."
        )
        best = "Where a game's data differ, the best sets the scale for all."
        return f"{text} {best}" if self.games_of_several_data else text

    @property
    def games_of_several_data(self) -> list[str]:
        """The games in which some run is measured against other data than its own."""
        scaled = (r for r in self.results if r.normalised is not None and r.scale.data)
        return sorted({r.run.game for r in scaled if r.run.data and r.run.data_kind != r.scale.data})

    def marked(self, experiment: ScoredExperiment) -> str:
        """An experiment's label as it stands beside its aggregates: with its group, or with * if it is unfinished."""
        if not experiment.is_final:
            return f"{experiment.label}*"
        return f"{experiment.label} [{self.groups[experiment]}]" if self.has_groups else experiment.label

    @functools.cached_property
    def improvements(self) -> dict[tuple[ScoredExperiment, ScoredExperiment], Estimate]:
        """The probability that the first experiment of each pair beats the second, in both orders.

        It is over the games that both have, so a pair needs only to be finished, and evaluated alike on those.
        """
        found = {}
        for first, second in itertools.combinations(self.groups, 2):
            shared = first.conditions.keys() & second.conditions.keys()
            if shared and all(first.conditions[game] == second.conditions[game] for game in shared):
                found[first, second] = chance = improvement(first.scores, second.scores)
                low, high = (None if end is None else 1 - end for end in (chance.high, chance.low))
                found[second, first] = Estimate(1 - chance.value, low, high)
        return found


def _letter(number: int) -> str:
    """Counts A to Z, and then AA to ZZ."""
    return chr(ord("A") + number % 26) * (1 + number // 26)
