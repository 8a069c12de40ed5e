"""The plots that compare experiments. Each is drawn on the page, and as a PDF for a paper with its data."""

import functools
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batch_rl.console.wording import plain
from batch_rl.report._comparison import Comparison
from batch_rl.report._drawing import Picture, count_along_x, drawing, legend_below, look_of
from batch_rl.report._statistics import AGGREGATES, Estimate
from batch_rl.report._tables import Row, estimate_columns

_COLUMN_INCHES = 3.25  # A column of a two-column paper.
_PAGE_INCHES = 5.4  # Half of the page's width.
_MOST_PAIRS = 6  # With more pairs of experiments than this, their probabilities are a grid.
_LEAST_SPAN = 0.1  # Of an axis of normalised scores. On less, tied scores would get ticks of many digits.
_SCORE_NAMES = {
    "human": "human-normalised score",
    "dqn": "DQN-normalised score",
    "behaviour": "behaviour-normalised score",
    "data": "data-normalised score",
}

Curve = Sequence[tuple[float, Estimate]]


class Plot(NamedTuple):
    name: str  # Of its files.
    rows: list[Row]  # The numbers that it shows.
    draw: Callable[[Picture], None]  # It sets the figure's height.
    title: str = ""  # Only if it is a user's text.

    def render(self, kind: str) -> bytes:
        out, texts = io.BytesIO(), {self.title, *(row["experiment"] for row in self.rows)}
        with drawing(out, kind, _COLUMN_INCHES if kind == "pdf" else _PAGE_INCHES, 1, texts) as figure:
            self.draw(figure)
        return out.getvalue()


def plots_across_games(comparison: Comparison) -> Iterator[Plot]:
    if not comparison.scores:
        return
    score = _SCORE_NAMES[comparison.normalize]
    # Experiments that may be ranked stand together, and a line parts them from the next group.
    groups = {label: comparison.groups.get(label, "unfinished") for label in comparison.scores}
    order = sorted(groups, key=groups.__getitem__)
    breaks = [row for row in range(1, len(order)) if groups[order[row]] != groups[order[row - 1]]]
    colours = [_look(comparison, label)["color"] for label in order]
    for name, title in AGGREGATES.items():
        estimates = comparison.aggregates[name]
        rows = [{"experiment": label, **estimate_columns(name, e)} for label, e in estimates.items()]
        bars = [(comparison.marked(label), estimates[label]) for label in order]
        yield Plot(name, rows, functools.partial(_intervals, bars, colours, breaks, title, score, None))
    profiles = {
        label: list(zip(comparison.thresholds.tolist(), shares, strict=True))
        for label, shares in comparison.profiles.items()
    }
    yield _curve_plot(
        comparison,
        "profile",
        profiles,
        ("threshold", "share"),
        "Performance profile",
        (score, "share of runs above"),
        comparison.marked,
    )
    if any(len(curve) > 1 for curve in comparison.iqm_curves.values()):
        along = comparison.axis_name
        yield _curve_plot(
            comparison,
            "iqm_curve",
            comparison.iqm_curves,
            (along, "iqm"),
            "IQM during training",
            (along, score),
            comparison.marked,
        )
    if comparison.improvements:
        yield _improvement_plot(comparison)


def plots_of_games(comparison: Comparison) -> Iterator[Plot]:
    """Each game's raw scores during training: the mean of the seeds, in a band from the lowest to the highest."""
    names: set[str] = set()
    for game in comparison.games:
        curves = {label: _mean_curve(comparison, label, game) for label in comparison.labels}
        name = re.sub(r"[^\w-]+", "_", game)
        while name.lower() in names:
            name += "_"
        names.add(name.lower())
        if any(curves.values()):
            along = comparison.axis_name
            plot = _curve_plot(
                comparison, f"games/{name}", curves, (along, "score"), plain(game), (along, "score"), str
            )
            names_of_ends = {"score_low": "score_min", "score_high": "score_max"}  # The band is no interval.
            yield plot._replace(
                rows=[{names_of_ends.get(k, k): v for k, v in row.items()} for row in plot.rows]
            )


def _mean_curve(comparison: Comparison, label: str, game: str) -> Curve:
    """It is of the runs that are averaged, in the iterations in which all of them have a score."""
    points = {r.run: {point.iteration: point for point in r.points} for r in comparison.averaged(label, game)}
    curve = []
    for iteration in sorted(set.intersection(*map(set, points.values()))) if points else ():
        scores = [own[iteration].value for own in points.values()]
        position = sum(
            run.position(own[iteration], comparison.axis_name) for run, own in points.items()
        ) / len(points)
        band = (min(scores), max(scores)) if len(scores) > 1 else (None, None)
        curve.append((position, Estimate(sum(scores) / len(scores), *band)))
    return curve


def _look(comparison: Comparison, label: str) -> dict[str, Any]:
    return look_of(comparison.labels.index(label))


def _characters(figure: Picture) -> int:
    """About how many characters of a legend fit across the figure."""
    return round(figure.get_figwidth() * 17)


def _intervals(
    bars: Sequence[tuple[str, Estimate]],
    colours: Sequence[str],
    breaks: Sequence[int],
    title: str,
    unit: str,
    mark: float | None,
    figure: Picture,
) -> None:
    """A row for each estimate, with a bar for its interval.

    A line is drawn above each row in `breaks`, and another at the value `mark`.
    """
    names = [
        "\n".join(figure.lettered(line, _characters(figure) * 4 // 9) for line in label.split("\n"))
        for label, _ in bars
    ]
    lines = max(name.count("\n") + 1 for name in names)
    figure.set_figheight(0.75 + len(names) * (0.05 + 0.11 * lines))
    axes = figure.subplots()
    for row, ((_, (value, low, high)), colour) in enumerate(zip(bars, colours, strict=True)):
        if low is not None and high is not None:
            axes.plot([low, high], [row, row], linewidth=7, alpha=0.6, color=colour, solid_capstyle="butt")
        axes.plot(value, row, "|", color="black", markersize=8, markeredgewidth=1)
    for row in breaks:
        axes.axhline(row - 0.5, color="black", linewidth=0.6)
    ends = [end for _, estimate in bars for end in estimate if end is not None]
    middle = (min(ends) + max(ends)) / 2
    if max(ends) - min(ends) < (span := _LEAST_SPAN * max(1, abs(middle))):
        axes.set_xlim(middle - 0.55 * span, middle + 0.55 * span)
    if mark is not None:
        axes.axvline(mark, color="grey", linestyle="--", linewidth=0.8)
        axes.set_xlim(-0.04, 1.04)
    axes.set_yticks(range(len(names)), names, fontsize="small")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", linewidth=0.4, alpha=0.5)
    axes.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_title(
        title, loc="right" if len(title) > 16 else "left"
    )  # A long one would overrun a narrow plot.
    axes.set_xlabel(unit, loc="right")


def _curve_plot(
    comparison: Comparison,
    name: str,
    curves: Mapping[str, Curve],
    columns: tuple[str, str],
    title: str,
    axis_names: tuple[str, str],
    in_legend: Callable[[str], str],
) -> Plot:
    rows = [
        {"experiment": label, columns[0]: position, **estimate_columns(columns[1], estimate)}
        for label, curve in curves.items()
        for position, estimate in curve
    ]

    def draw(figure: Picture) -> None:
        figure.set_figheight(0.62 * figure.get_figwidth())
        axes, lines = figure.subplots(), {}
        for label, curve in ((label, curve) for label, curve in curves.items() if curve):
            x, look = [position for position, _ in curve], _look(comparison, label)
            values, low, high = np.array([estimate for _, estimate in curve], float).T
            (lines[in_legend(label)],) = axes.plot(
                x, values, linewidth=1.2, marker="." * (len(x) < 8), **look
            )
            if len(x) == 1:
                axes.vlines(x, low, high, color=look["color"], alpha=0.4, linewidth=3)
            axes.fill_between(
                x, low, high, color=look["color"], alpha=0.2 if len(curves) < 6 else 0.1, linewidth=0
            )
        if axis_names[0] == comparison.axis_name:
            count_along_x(axes, axis_names[0])
        axes.grid(linewidth=0.4, alpha=0.5)
        axes.set(title=figure.lettered(title), xlabel=axis_names[0], ylabel=axis_names[1])
        legend_below(figure, lines, _characters(figure))

    return Plot(name, rows, draw, title)


def _improvement_plot(comparison: Comparison) -> Plot:
    chances = comparison.improvements
    labels = [label for label in comparison.scores if any(label in pair for pair in chances)]
    rows = [
        {"experiment": first, "against": second, **estimate_columns("probability", chance)}
        for (first, second), chance in chances.items()
    ]
    if len(chances) > 2 * _MOST_PAIRS:
        return Plot("improvement", rows, functools.partial(_improvement_grid, chances, labels))
    # Each pair is shown once, with the likelier winner first.
    pairs = [max((a, b), (b, a), key=lambda pair: chances[pair].value) for a, b in list(chances)[::2]]
    bars = [(f"{first}\nover {second}", chances[first, second]) for first, second in pairs]
    colours = [_look(comparison, first)["color"] for first, _ in pairs]
    draw = functools.partial(_intervals, bars, colours, (), "Probability of improvement", "probability", 0.5)
    return Plot("improvement", rows, draw)


def _improvement_grid(
    chances: Mapping[tuple[str, str], Estimate], labels: Sequence[str], figure: Picture
) -> None:
    """The experiments are numbered, and named in a key below, since their labels would leave the grid no room."""
    count, size = len(labels), figure.get_figwidth()
    key = "\n".join(
        figure.lettered(f"{number}  {label}", _characters(figure)) for number, label in enumerate(labels, 1)
    )
    figure.set_figheight(min(0.85 * size, 0.7 + 0.25 * count) + 0.125 * (key.count("\n") + 1))
    axes, grid = figure.subplots(), np.full((count, count), np.nan)
    font = min(8, 24 * size / count)
    for (first, second), (value, low, high) in chances.items():
        row, column = labels.index(first), labels.index(second)
        grid[row, column] = value
        clear = low is not None and high is not None and (low > 0.5 or high < 0.5)
        style: dict[str, Any] = {
            "color": "white" if abs(value - 0.5) > 0.35 else "black",
            "weight": "bold" if clear else "normal",
        }
        axes.text(column + 1, row + 1, f"{100 * value:.0f}", ha="center", va="center", size=font, **style)
    edges = np.arange(count + 1) + 0.5
    axes.pcolormesh(edges, edges, grid, cmap="RdBu", vmin=-0.1, vmax=1.1)
    ticks = range(1, count + 1)
    axes.set(
        xticks=ticks, yticks=ticks, ylim=(count + 0.5, 0.5), title="Chance that a row beats a column, in %"
    )
    axes.tick_params(length=0, labelsize=font)
    axes.spines[:].set_visible(False)
    axes.set_xlabel("bold where the 95% interval excludes 50", fontsize="small")
    figure.supxlabel(key, x=0.02, ha="left", fontsize="small")
