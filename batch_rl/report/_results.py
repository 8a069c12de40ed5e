"""Gives each run of an experiment its score, and decides which of those scores are alike enough to be averaged."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batch_rl.errors import UserError
from batch_rl.report._experiments import Experiment
from batch_rl.report._runs import FULL_TIME_LIMIT, Point, Protocol, RunSummary
from batch_rl.report._scales import Scale


class Evaluation:
    """One of "last", "best", "last:N" for the mean of the last N, or an iteration's number."""

    def __init__(self, text: str):
        self.text = text.strip().lower()
        if not re.fullmatch(r"last|best|last:[1-9][0-9]{0,8}|[0-9]{1,9}", self.text):
            raise UserError(
                f"Cannot read --evaluation={text}. Write last, best, last:5 for the mean of the last five, or an "
                "iteration's number."
            )
        self.is_fixed = self.text.isdecimal()  # Then what a run did after that iteration does not count.
        self.count = int(self.text.partition(":")[2] or 1)  # How many evaluations a run needs.

    @property
    def description(self) -> str:
        if self.is_fixed:
            return f"its evaluation in iteration {self.text}, counting from 0"
        if self.text == "best":
            return "its best evaluation, which overrates a noisy run"
        return f"the mean of its last {self.count} evaluations" if self.count > 1 else "its last evaluation"

    def pick(self, points: Sequence[Point]) -> Point | None:
        """Returns None if the run does not have the evaluations that were asked for."""
        if self.is_fixed:
            return next((point for point in points if point.iteration == int(self.text)), None)
        if self.text == "best":
            return max(points, key=lambda point: point.value, default=None)
        if len(points) < self.count:
            return None
        return points[-1]._replace(value=float(np.mean([point.value for point in points[-self.count :]])))


class Result(NamedTuple):
    run: RunSummary
    label: str  # Of its experiment.
    protocol: Protocol  # The same for all of its experiment.
    points: list[Point]  # Its scores under that protocol.
    score: Point | None
    final: bool  # Whether the score is from the end of training, or from the iteration that was asked for.
    averaged: bool  # Whether the score is part of its experiment's mean on the game.
    scale: Scale = Scale()

    @property
    def value(self) -> float:
        """The score of a run that has one, as all that are averaged do."""
        assert self.score
        return self.score.value

    @property
    def normalised(self) -> float | None:
        return None if self.score is None or self.scale.problem else self.scale.normalise(self.score.value)

    @property
    def is_later(self) -> bool:
        """Whether the score is from `batch-rl evaluate`."""
        if self.score is None or self.protocol.epsilon is None:
            return False
        own = self.run.points("eval_return") if self.protocol == self.run.own_protocol else []
        return self.score.iteration not in {point.iteration for point in own}

    @property
    def conditions(self) -> tuple[str, ...]:
        """All that must agree for two scores on a game to be ranked, in words."""
        spec = self.run.manifest.environment
        return (
            *self.protocol.phrases,
            f"time limit {spec.max_episode_steps or FULL_TIME_LIMIT:,}",
            f"frame skip {spec.frame_skip}",
            "the default mode" if spec.mode is None else f"mode {spec.mode}",
            "the default difficulty" if spec.difficulty is None else f"difficulty {spec.difficulty}",
        )


def score_experiment(experiment: Experiment, evaluation: Evaluation) -> list[Result]:
    """Scores all runs under one protocol. A game's finished runs are averaged, or else its unfinished ones."""
    protocol = _choose_protocol(experiment.runs, evaluation)
    results = []
    for run in experiment.runs:
        points = run.scores.get(protocol, [])
        final = _is_current(run, protocol, evaluation) and (evaluation.is_fixed or run.finished)
        results.append(Result(run, experiment.label, protocol, points, evaluation.pick(points), final, final))
    done = {result.run.game for result in results if result.final}
    under_way = [result for result in results if result.score and result.run.game not in done]
    levelled = _levelled(under_way, evaluation)
    return [levelled.get(result.run, result) for result in results]


def _is_current(run: RunSummary, protocol: Protocol, evaluation: Evaluation) -> bool:
    """Whether a run has a score under a protocol, and has not trained on since the last evaluation of that kind."""
    points = run.scores.get(protocol, [])
    if not evaluation.pick(points):
        return False
    return evaluation.is_fixed or protocol.epsilon is None or points[-1].iteration >= run.iterations - 1


def _choose_protocol(runs: Sequence[RunSummary], evaluation: Evaluation) -> Protocol:
    """Returns the protocol that scores the most runs.

    On a tie, the runs' own comes first, then the later one with the most episodes, and training returns come last.
    """

    def merit(protocol: Protocol) -> tuple[int, int, int, bool, bool, int]:
        current = [run for run in runs if _is_current(run, protocol, evaluation)]
        return (
            sum(run.finished for run in current),
            len(current),
            sum(protocol in run.scores for run in runs),
            protocol == runs[0].own_protocol,
            protocol.epsilon is not None,
            sum(len(later.returns) for run in runs for later in run.later if later.protocol == protocol),
        )

    protocols = {protocol for run in runs for protocol in run.scores}
    if all(run.points("eval_return") for run in runs if run.scores):
        protocols = {protocol for protocol in protocols if protocol.epsilon is not None}
    return max(sorted(protocols, key=repr), key=merit, default=runs[0].own_protocol)


def _levelled(results: Sequence[Result], evaluation: Evaluation) -> dict[RunSummary, Result]:
    """Scores unfinished runs at one iteration: the latest at which the most of them have a score."""
    reached = [{point.iteration for point in result.points[evaluation.count - 1 :]} for result in results]
    counts = collections.Counter(iteration for iterations in reached for iteration in iterations)
    last = max(counts, key=lambda iteration: (counts[iteration], iteration), default=0)
    levelled = {}
    for result, iterations in zip(results, reached, strict=True):
        if last in iterations:
            score = evaluation.pick([point for point in result.points if point.iteration <= last])
            levelled[result.run] = result._replace(score=score, averaged=True)
    return levelled
