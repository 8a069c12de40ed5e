"""Averages runs into a curve, and draws it. Every curve on the page and in the figures is drawn here."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from batch_rl.report._comparison import ScoredExperiment
from batch_rl.report._runs import Point, RunSummary
from batch_rl.report._statistics import Estimate, Scores

Curve = list[tuple[float, Estimate]]  # Each point's position on the x axis, and its value with a band.
Series = Mapping[RunSummary, Sequence[Point]]

_IQM_POINTS = 20  # Each takes a bootstrap.
_MOST_MARKERS = 10
_DASHES = ("-", "--", ":", "-.")


def _shared_iterations(series: Series, axis: str) -> list[tuple[float, dict[RunSummary, float]]]:
    """For each iteration in which all runs have a point: their mean position on `axis`, and each run's value."""
    points = {run: {point.iteration: point for point in own} for run, own in series.items()}
    shared = set.intersection(*map(set, points.values())) if points else set()
    return [
        (
            sum(run.position(own[iteration], axis) for run, own in points.items()) / len(points),
            {run: own[iteration].value for run, own in points.items()},
        )
        for iteration in sorted(shared)
    ]


def mean_curve(series: Series, axis: str) -> Curve:
    """The mean of the runs, in a band from the lowest to the highest."""
    curve = []
    for position, by_run in _shared_iterations(series, axis):
        values = by_run.values()
        band = (min(values), max(values)) if len(values) > 1 else (None, None)
        curve.append((position, Estimate(sum(values) / len(values), *band)))
    return curve


def iqm_curve(experiment: ScoredExperiment, axis: str, seed: int) -> Curve:
    """The IQM of an experiment's normalised scores, with its 95% interval, at evenly spread iterations."""
    counted = experiment.counted
    shared = _shared_iterations({r.run: r.points for own in counted.values() for r in own}, axis)
    curve = []
    for place in np.linspace(0, len(shared) - 1, min(len(shared), _IQM_POINTS)).round().astype(int):
        position, values = shared[place]
        by_game = {game: [r.scale.normalise(values[r.run]) for r in own] for game, own in counted.items()}
        curve.append((position, Scores(by_game, seed).aggregate("iqm")))
    return curve


def colour_of(number: int) -> str:
    return f"C{number % 10}"


def draw_curve(axes: Axes, curve: Curve, number: int | None, *, thin: bool = False) -> Line2D:
    """Draws a curve with its band, and returns its line.

    `number` picks the colour, and None is black. After ten, the colours repeat with other dashes. A `thin` curve is
    one run's, behind a mean.
    """
    colour = "black" if number is None else colour_of(number)
    x = [position for position, _ in curve]
    values, low, high = np.array([estimate for _, estimate in curve], float).T
    (line,) = axes.plot(
        x,
        values,
        color=colour,
        linestyle=_DASHES[(number or 0) // 10 % len(_DASHES)],
        marker="." if len(x) <= _MOST_MARKERS else "",
        linewidth=0.7 if thin else 1.4,
        alpha=0.6 if thin else 1,
    )
    if len(x) == 1:
        axes.vlines(x, low, high, color=colour, alpha=0.4, linewidth=3)
    elif np.isfinite(low).any():
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    return line


def count_along_x(axes: Axes, axis: str) -> None:
    """Makes x a count of steps or updates, from 0. Call it once all lines are drawn."""
    axes.set_xlabel(axis)
    axes.set_xlim(0, max(1, 1.05 * axes.dataLim.x1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
