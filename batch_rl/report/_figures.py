"""The plots that compare experiments. Each can be drawn on the page, or as a PDF for a paper with its data."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from batch_rl.console.wording import plain
from batch_rl.report._comparison import Comparison, ScoredExperiment
from batch_rl.report._curves import Curve, colour_of, count_along_x, draw_curve, iqm_curve, mean_curve
from batch_rl.report._drawing import Picture, render
from batch_rl.report._statistics import AGGREGATES, Estimate, profile_thresholds
from batch_rl.report._tables import Table, estimate_names

_INCHES = {"pdf": 3.25, "svg": 5.4}  # A column of a two-column paper, and half of the page.
_MOST_PAIRS = 6  # With more pairs of experiments than this, their probabilities are a grid.
_LEAST_SPAN = 0.1  # Of an axis of normalised scores. On less, tied scores would get ticks of many digits.


class Plot(NamedTuple):
    name: str  # Of its files.
    table: Table  # The numbers that it shows. Each row begins with an experiment's label.
    draw: Callable[[Picture], object]
    title: str = ""  # A game's name may need fonts of its own, as labels may.

    def render(self, kind: str) -> bytes:
        return render(self.draw, kind, _INCHES[kind], {self.title, *(str(row[0]) for row in self.table.rows)})


def plots_across_games(comparison: Comparison) -> Iterator[Plot]:
    scored, axis = comparison.aggregated, comparison.axis
    if not scored:
        return
    unit = f"{comparison.normalize.replace('dqn', 'DQN')}-normalised score"
    yield from (_aggregate_plot(comparison, name, unit) for name in AGGREGATES)
    thresholds = profile_thresholds([experiment.scores for experiment in scored])
    profiles = {e: list(zip(thresholds.tolist(), e.scores.profile(thresholds), strict=True)) for e in scored}
    words = _Words("Performance profile", unit, "share of runs above", comparison.marked)
    yield _curve_plot("profile", profiles, ("threshold", *estimate_names("share")), words)
    iqms = {e: iqm_curve(e, axis, seed) for seed, e in enumerate(scored)}
    if any(len(curve) > 1 for curve in iqms.values()):
        words = _Words("IQM during training", axis, unit, comparison.marked)
        yield _curve_plot("iqm_curve", iqms, (axis, *estimate_names("iqm")), words)
    if chances := comparison.improvements:
        rows = [(first.label, second.label, *chance) for (first, second), chance in chances.items()]
        table = Table(("experiment", "against", *estimate_names("probability")), rows)
        draw = _improvement_grid if len(chances) > 2 * _MOST_PAIRS else _improvement_bars
        yield Plot("improvement", table, lambda picture: draw(picture, comparison))


def plots_of_games(comparison: Comparison) -> Iterator[Plot]:
    """Each game's raw scores during training, of the runs that are averaged."""
    axis = comparison.axis
    names: set[str] = set()
    for game in comparison.games:
        name = re.sub(r"[^\w-]+", "_", game)
        while name.lower() in names:
            name += "_"
        names.add(name.lower())
        averaged = {e: e.averaged[game] for e in comparison.experiments if game in e.averaged}
        curves = {e: mean_curve({r.run: r.points for r in own}, axis) for e, own in averaged.items()}
        if any(curves.values()):
            words = _Words(plain(game), axis, "score", lambda experiment: experiment.label)
            yield _curve_plot(f"games/{name}", curves, (axis, "score", "score_min", "score_max"), words)


class _Words(NamedTuple):
    title: str
    x: str
    y: str
    legend: Callable[[ScoredExperiment], str]


def _curve_plot(
    name: str, curves: Mapping[ScoredExperiment, Curve], columns: Sequence[str], words: _Words
) -> Plot:
    def draw(picture: Picture) -> None:
        picture.set_figheight(0.62 * picture.get_figwidth())
        axes = picture.add_subplot(xlabel=words.x, ylabel=words.y)
        lines = {words.legend(e): draw_curve(axes, curve, e.number) for e, curve in curves.items() if curve}
        if words.x in ("steps", "updates"):
            count_along_x(axes, words.x)
        axes.grid(linewidth=0.4, alpha=0.5)
        axes.set_title(picture.lettered(words.title, picture.characters * 2 // 3))
        picture.legend_below(lines)

    rows = [(e.label, position, *estimate) for e, curve in curves.items() for position, estimate in curve]
    return Plot(name, Table(("experiment", *columns), rows), draw, words.title)


class _Bar(NamedTuple):
    lines: Sequence[str]  # Of its name.
    estimate: Estimate
    colour: str


def _draw_bars(picture: Picture, bars: Sequence[_Bar], unit: str) -> Axes:
    """Draws a row for each estimate, with a bar for its interval."""
    width = picture.characters * 4 // 9
    names = ["\n".join(picture.lettered(line, width) for line in bar.lines) for bar in bars]
    lines = max(name.count("\n") + 1 for name in names)
    picture.set_figheight(0.75 + len(names) * (0.05 + 0.11 * lines))
    axes = picture.add_subplot()
    for row, (_, (value, low, high), colour) in enumerate(bars):
        if low is not None and high is not None:
            axes.plot([low, high], [row, row], linewidth=7, alpha=0.6, color=colour, solid_capstyle="butt")
        axes.plot(value, row, "|", color="black", markersize=8, markeredgewidth=1)
    least, most = axes.dataLim.intervalx
    middle = (least + most) / 2
    if most - least < (span := _LEAST_SPAN * max(1, abs(middle))):
        axes.set_xlim(middle - 0.55 * span, middle + 0.55 * span)
    axes.set_yticks(range(len(names)), names, fontsize="small")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", linewidth=0.4, alpha=0.5)
    axes.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel(unit, loc="right")
    return axes


def _aggregate_plot(comparison: Comparison, name: str, unit: str) -> Plot:
    def draw(picture: Picture) -> None:
        # Experiments that may be ranked stand together, and a line parts them from the next group.
        groups = {e: comparison.groups.get(e, "unfinished") for e in comparison.aggregated}
        order = sorted(groups, key=groups.__getitem__)
        bars = [_Bar([comparison.marked(e)], e.aggregates[name], colour_of(e.number)) for e in order]
        axes = _draw_bars(picture, bars, unit)
        axes.set_title(AGGREGATES[name])
        for row in range(1, len(order)):
            if groups[order[row]] != groups[order[row - 1]]:
                axes.axhline(row - 0.5, color="black", linewidth=0.6)

    rows = [(experiment.label, *experiment.aggregates[name]) for experiment in comparison.aggregated]
    return Plot(name, Table(("experiment", *estimate_names(name)), rows), draw)


def _improvement_bars(picture: Picture, comparison: Comparison) -> None:
    """Shows each pair once, with the likelier winner first."""
    bars = [
        _Bar([first.label, f"over {second.label}"], chance, colour_of(first.number))
        for (first, second), chance in comparison.improvements.items()
        if chance.value > 0.5 or (chance.value == 0.5 and first.number < second.number)
    ]
    axes = _draw_bars(picture, bars, "probability")
    axes.axvline(0.5, color="grey", linestyle="--", linewidth=0.8)
    axes.set_xlim(-0.04, 1.04)
    axes.set_title("Probability of improvement", loc="right")  # On the left it would overrun a narrow plot.


def _improvement_grid(picture: Picture, comparison: Comparison) -> None:
    """The experiments are numbered, and named in a key below, since their labels would leave the grid no room."""
    chances = comparison.improvements
    shown = [e for e in comparison.experiments if any(e in pair for pair in chances)]
    count, size = len(shown), picture.get_figwidth()
    key = "\n".join(picture.lettered(f"{n}  {e.label}", picture.characters) for n, e in enumerate(shown, 1))
    picture.set_figheight(min(0.85 * size, 0.7 + 0.25 * count) + 0.125 * (key.count("\n") + 1))
    axes, grid = picture.add_subplot(), np.full((count, count), np.nan)
    font = min(8, 24 * size / count)
    for (first, second), (value, low, high) in chances.items():
        row, column = shown.index(first), shown.index(second)
        grid[row, column] = value
        text = axes.text(column + 1, row + 1, f"{100 * value:.0f}", ha="center", va="center", size=font)
        is_clear = low is not None and high is not None and (low > 0.5 or high < 0.5)
        text.set_color("white" if abs(value - 0.5) > 0.35 else "black")
        text.set_fontweight("bold" if is_clear else "normal")
    edges, ticks = np.arange(count + 1) + 0.5, range(1, count + 1)
    axes.pcolormesh(edges, edges, grid, cmap="RdBu", vmin=-0.1, vmax=1.1)
    axes.set(xticks=ticks, yticks=ticks, ylim=(count + 0.5, 0.5))
    axes.tick_params(length=0, labelsize=font)
    axes.spines[:].set_visible(False)
    axes.set_title("Chance that a row beats a column, in %")
    axes.set_xlabel("bold where the 95% interval excludes 50", fontsize="small")
    picture.supxlabel(key, x=0.02, ha="left", fontsize="small")
