"""The page's charts of single games, which show how the runs went. Each is an SVG."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from batch_rl.console.wording import plain
from batch_rl.report._drawing import count_along_x, drawing, legend_below, look_of
from batch_rl.report._results import Result
from batch_rl.report._runs import Play, Point, RunSummary, axis_for, group_by
from batch_rl.runs.metrics import is_run_metric

_WIDTH = 11  # Inches.
_MOST_PANELS = 40
_MOST_LINES = 20  # With more runs than this in a panel, only each experiment's mean is drawn.


def _curves(
    axes: Any,
    series: Mapping[RunSummary, Sequence[Point]],
    axis: str = "steps",
    look: Any = None,
    seeds: bool = True,
) -> Any:
    """Draws each seed's points, and their mean. Returns the mean's line, if there is one.

    The mean is of the finished runs if there are any, in the iterations that all of them have. With a `look`, all
    lines have its colour. Without one, each seed has a colour and a label of its own.
    """
    curves = {
        run: {point.iteration: (run.position(point, axis), point.value) for point in points}
        for run, points in series.items()
        if points
    }
    if not curves:
        return None
    averaged = [curve for run, curve in curves.items() if run.finished] or list(curves.values())
    shared = sorted(set.intersection(*map(set, averaged)))
    mean = np.mean([[curve[iteration] for iteration in shared] for curve in averaged], axis=0).reshape(-1, 2)
    marks = {"marker": "o" if len(shared) < 12 else None, "markersize": 3}
    seed = next(iter(curves)).manifest.seed
    name = f"seed {seed}" if len(curves) == 1 and seed is not None else "mean"
    (line,) = axes.plot(
        *mean.T, linewidth=2, zorder=3, **(look or {"color": "black", "label": name}), **marks
    )
    for run, curve in curves.items() if seeds and len(curves) > 1 else ():
        style = {**look, "alpha": 0.3} if look else {"label": f"seed {run.manifest.seed}", "alpha": 0.7}
        axes.plot(*np.array(list(curve.values())).T, linewidth=1, **style, **marks)
    count_along_x(axes, axis)
    return line


def _later_marks(axes: Any, runs: Sequence[RunSummary], axis: str, colour: str) -> Any:
    """Marks the results of `batch-rl evaluate`. Returns their line, if there are any."""
    marks = [(run.position(later.point, axis), later.point.value) for run in runs for later in run.later]
    if not marks:
        return None
    (line,) = axes.plot(*np.array(marks).T, "D", color=colour, markerfacecolor="none", markersize=7)
    count_along_x(axes, axis)
    return line


def _time_shares(axes: Any, runs: Sequence[RunSummary]) -> None:
    seconds: dict[str, float] = {}
    for record in (record for run in runs for record in run.metrics):
        for key in (key for key in record if key.startswith("share_")):
            seconds[key] = seconds.get(key, 0) + record[key] * record["seconds"]
    parts = [key.removeprefix("share_").replace("_", " ") for key in seconds]
    axes.barh(parts, np.array(list(seconds.values())) / (sum(seconds.values()) or 1), color="C0")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_title("Where the time went")


def _mark_empty(panels: Sequence[Any]) -> None:
    for axes in panels:
        if not axes.has_data():
            axes.text(0.5, 0.5, "not recorded", ha="center", color="grey", transform=axes.transAxes)
            axes.set_axis_off()


def dataset_chart(runs: Sequence[RunSummary], plays: Sequence[Play]) -> bytes:
    """What the seeds of one online experiment logged in one game."""
    out = io.BytesIO()
    with drawing(out, "svg", _WIDTH, 5.2) as figure:
        panels = figure.subplots(2, 4).ravel()
        train, evaluation, returns, lengths, actions, epsilon, speed, shares = panels
        for axes, key, title in (
            (train, "train_return", "Training return"),
            (evaluation, "eval_return", "Evaluation return"),
            (epsilon, "epsilon", "Epsilon"),
            (speed, "train_steps_per_second", "Training steps per second"),
        ):
            _curves(axes, {run: run.points(key) for run in runs})
            axes.set_title(title)
        if marks := _later_marks(evaluation, runs, "steps", "C3"):
            evaluation.legend([marks], ["later evaluation"])
        speed.set_ylim(0, 1.1 * speed.get_ylim()[1])
        if train.has_data() and len(runs) <= 8:
            train.legend(ncols=2, columnspacing=0.8, handlelength=1.2)
        for axes, name in ((returns, "returns"), (lengths, "lengths")):
            values = np.concatenate([getattr(play, name) for play in plays])
            if len(values):
                whole = np.ptp(values) < 60 and (values == values.round()).all()
                axes.hist(
                    values, np.arange(values.min() - 0.5, values.max() + 1) if whole else 30, color="C0"
                )
            axes.set(title=f"Episode {name}", ylabel="episodes")
        lengths.set_xlabel("steps")
        counts = np.sum([play.action_counts for play in plays], axis=0)
        actions.barh(runs[0].manifest.environment.action_names, counts / max(1, counts.sum()), color="C0")
        actions.invert_yaxis()
        actions.tick_params(axis="y", labelsize=9 if len(counts) < 10 else 6)
        actions.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        actions.set_title("Action shares")
        _time_shares(shares, runs)
        _mark_empty(panels)
    return out.getvalue()


def data_levels(runs: Sequence[RunSummary]) -> dict[str, float]:
    """The mean return of each kind of fixed data that these runs learned from, by a name for it."""
    runs = [run for run in runs if run.fixed_data_return is not None]
    several = len({run.data_name for run in runs}) > 1

    def name(run: RunSummary) -> str:
        kind = run.data.subset if run.data and not several else run.data_kind
        return plain(f"{kind}, clipped rewards" if run.clipped_data else kind)

    groups = group_by(runs, name)
    return {
        name: float(np.mean([run.fixed_data_return or 0 for run in group])) for name, group in groups.items()
    }


def learning_chart(groups: Mapping[str, Sequence[Result]], brief: bool) -> bytes:
    """Every experiment's runs on one game: scores, speed, and each metric of the learners' unless it is `brief`.

    `groups` has all the report's experiments, also those with no run here, so that each keeps its colour.
    """
    runs = [result.run for results in groups.values() for result in results]
    keys = dict.fromkeys(key for run in runs for record in run.metrics for key in record)
    names = sorted((key for key in keys if not is_run_metric(key)), key=lambda name: name != "loss")
    titles: dict[str | None, str] = {None: "Score", "updates_per_second": "Updates per second"}
    titles |= {name: plain(name) for name in names[: 1 if brief else _MOST_PANELS]}
    count, out = len(titles) + (not brief), io.BytesIO()
    columns = 3 if count <= 6 else 4
    rows = -(-count // columns)
    with drawing(out, "svg", _WIDTH, 2.5 * rows) as figure:
        panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
        lines = {}
        for axes, (key, title) in zip(panels, titles.items(), strict=False):
            for number, (label, group) in enumerate(groups.items()):
                series = {r.run: r.run.points(key) if key else r.points for r in group}
                if line := _curves(axes, series, axis_for(runs), look_of(number), len(runs) <= _MOST_LINES):
                    lines[label] = line
            axes.set_title(title)
        for number, group in enumerate(groups.values()):
            if marks := _later_marks(
                panels[0], [r.run for r in group], axis_for(runs), look_of(number)["color"]
            ):
                lines.setdefault("later evaluation", marks)
        for (name, level), dashes in zip(data_levels(runs).items(), itertools.cycle(("--", ":", "-."))):
            lines[f"data ({name})"] = panels[0].axhline(level, color="grey", linestyle=dashes)
        panels[1].set_ylim(0, 1.1 * panels[1].get_ylim()[1])
        if not brief:
            _time_shares(panels[-1], runs)
        _mark_empty(panels)
        if lines:
            legend_below(figure, lines, 170)
    return out.getvalue()
