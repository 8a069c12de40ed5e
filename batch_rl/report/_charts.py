"""The page's charts of single games, which show how the runs went."""

import collections
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from batch_rl.console.wording import plain
from batch_rl.report._comparison import ScoredExperiment
from batch_rl.report._curves import Series, colour_of, count_along_x, draw_curve, mean_curve
from batch_rl.report._drawing import Picture
from batch_rl.report._results import Result
from batch_rl.report._runs import RunSummary, axis_for, group_by
from batch_rl.storage.manifest import is_in_colour
from batch_rl.storage.metrics_file import is_run_metric, metric
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.arrays import Array

SAMPLED_SHARDS = 12  # Episodes and actions are read from this many shards, spread over each run.
_MOST_PANELS = 40
_MOST_SEEDS = 8  # In a legend.


def draw_learning(
    picture: Picture, results: Mapping[ScoredExperiment, Sequence[Result]], brief: bool
) -> None:
    """Draws the results on one game: scores, speed, and each metric of the learners' unless it is `brief`."""
    runs = [result.run for own in results.values() for result in own]
    axis = axis_for(runs)
    recorded = dict.fromkeys(name for run in runs for line in run.metrics for name in line)
    names = [name for name in recorded if not is_run_metric(name)]
    metrics = sorted(names, key=lambda name: name != "loss")[: 1 if brief else _MOST_PANELS]
    titles = ["Score", "Updates per second", *map(plain, metrics)]
    panels = _add_panels(picture, titles if brief else [*titles, "Where the time went"])
    lines = {}
    for axes, key in zip(panels, [None, "updates_per_second", *metrics], strict=False):
        for experiment, own in results.items():
            series = {r.run: r.run.points(key) if key else r.points for r in own}
            if line := _draw_runs(axes, series, [r.run for r in own if r.averaged], axis, experiment.number):
                lines[experiment.label] = line
        count_along_x(axes, axis)
    for experiment, own in results.items():
        if marks := _mark_later(panels[0], [result.run for result in own], axis, experiment.number):
            lines.setdefault("later evaluation", marks)
    for (name, level), dashes in zip(data_levels(runs).items(), itertools.cycle(("--", ":", "-."))):
        lines[f"data ({name})"] = panels[0].axhline(level, color="grey", linestyle=dashes)
    _from_zero(panels[1])
    if not brief:
        _draw_time_shares(panels[-1], runs)
    _mark_empty(picture)
    if lines:
        picture.legend_below(lines)


def draw_dataset(picture: Picture, runs: Sequence[RunSummary]) -> None:
    """Draws what the seeds of one online experiment logged in one game."""
    titles = ["Training return", "Evaluation return", "Episode returns", "Episode lengths"]
    titles += ["Action shares", "Epsilon", "Training steps per second", "Where the time went"]
    train, evaluation, returns, lengths, actions, epsilon, speed, shares = _add_panels(picture, titles)
    if (lines := _draw_seeds(train, runs, "train_return")) and len(runs) <= _MOST_SEEDS:
        train.legend(lines.values(), lines, ncols=2, columnspacing=0.8, handlelength=1.2)
    _draw_seeds(evaluation, runs, "eval_return")
    if marks := _mark_later(evaluation, runs, "steps", 3):
        evaluation.legend([marks], ["later evaluation"])
    _draw_seeds(epsilon, runs, "epsilon")
    _draw_seeds(speed, runs, "train_steps_per_second")
    _from_zero(speed)
    shards = [shard for run in runs for shard in _sampled_shards(run)]
    _draw_histogram(returns, (value for shard in shards for value in shard.table.raw_return))
    _draw_histogram(lengths, (value for shard in shards for value in shard.table.length))
    lengths.set_xlabel("steps")
    names = runs[0].manifest.environment.action_names
    counts = np.zeros(len(names), np.int64)
    for shard in shards:
        counts += np.bincount(shard.actions, minlength=len(names))
        counts[0] -= shard.info.rows - shard.info.steps  # Padding rows hold action 0.
    _draw_shares(actions, dict(zip(names, counts, strict=True)))
    _draw_time_shares(shares, runs)
    _mark_empty(picture)


def _sampled_shards(run: RunSummary) -> list[Shard]:
    infos = run.manifest.shards
    chosen = np.linspace(0, len(infos) - 1, min(len(infos), SAMPLED_SHARDS)).round().astype(int)
    return [Shard(run.folder, run.manifest, infos[place]) for place in chosen]


def sampled_frames(run: RunSummary) -> Iterator[Array]:
    """Yields six frames from early to late in an online run, if its observations are pictures."""
    spec, shards = run.manifest.environment, _sampled_shards(run)
    is_picture = spec.observation_dtype == "uint8" and (
        len(spec.observation_shape) == 2 or is_in_colour(spec)
    )
    for place in np.linspace(0, len(shards), 6, endpoint=False) if is_picture and shards else ():
        shard = shards[int(place)]
        if shard.frames_path.exists():  # A compact copy has none.
            episode = StoredEpisode(shard, int(place % 1 * shard.info.episodes))
            yield episode.rows(spec.stack_size - 1 + episode.length * 2 // 3, 1)[0]


def data_levels(runs: Sequence[RunSummary]) -> dict[str, float]:
    """The mean return of each kind of fixed data that these runs learned from, by a name for it."""
    returns = {run: run.fixed_data_return for run in runs if run.fixed_data_return is not None}
    several = len({run.places.data for run in returns}) > 1

    def name(run: RunSummary) -> str:
        kind = run.data.subset if run.data and not several else run.data_kind
        return plain(f"{kind}, clipped rewards" if run.clipped_data else kind)

    kinds = group_by(returns, name)
    return {kind: statistics.fmean(returns[run] for run in own) for kind, own in kinds.items()}


def _add_panels(picture: Picture, titles: Sequence[str]) -> list[Axes]:
    columns = 3 if len(titles) <= 6 else 4
    rows = -(-len(titles) // columns)
    picture.set_figheight(2.5 * rows)
    return [picture.add_subplot(rows, columns, place, title=title) for place, title in enumerate(titles, 1)]


def _draw_runs(
    axes: Axes, series: Series, averaged: Sequence[RunSummary], axis: str, number: int
) -> Line2D | None:
    """Draws the mean of the `averaged` runs, or else of all, and returns its line, if they have any points.

    A run that the mean leaves out, or cuts short, gets a thin line of its own.
    """
    series = {run: points for run, points in series.items() if points}
    in_mean = {run: series[run] for run in averaged if run in series} or series
    mean, line = mean_curve(in_mean, axis), None
    for run, points in series.items():
        if run not in in_mean or len(points) > len(mean):
            line = draw_curve(axes, mean_curve({run: points}, axis), number, thin=True)
    return draw_curve(axes, mean, number) if mean else line


def _draw_seeds(axes: Axes, runs: Sequence[RunSummary], key: str) -> dict[str, Line2D]:
    """Draws each run's metric in a colour of its own, and the finished runs' mean. Returns the lines by name."""
    series = {run: points for run in runs if (points := run.points(key))}
    lines = {}
    for number, (run, points) in enumerate(series.items()):
        name = "the run" if run.manifest.seed is None else f"seed {run.manifest.seed}"
        lines[name] = draw_curve(axes, mean_curve({run: points}, "steps"), number, thin=len(series) > 1)
    finished = {run: points for run, points in series.items() if run.finished} or series
    if len(series) > 1 and (mean := mean_curve(finished, "steps")):
        lines["mean"] = draw_curve(axes, mean, None)
    count_along_x(axes, "steps")
    return lines


def _mark_later(axes: Axes, runs: Sequence[RunSummary], axis: str, number: int) -> Line2D | None:
    """Marks the results of `batch-rl evaluate`. Returns their line, if there are any."""
    marks = [(run.position(later.point, axis), later.point.value) for run in runs for later in run.later]
    if not marks:
        return None
    x, y = np.array(marks).T
    (line,) = axes.plot(x, y, "D", color=colour_of(number), markerfacecolor="none", markersize=7)
    count_along_x(axes, axis)
    return line


def _draw_histogram(axes: Axes, of_episodes: Iterable[float]) -> None:
    if len(values := np.fromiter(of_episodes, float)):
        is_whole = np.ptp(values) < 60 and (values == values.round()).all()
        axes.hist(values, np.arange(values.min() - 0.5, values.max() + 1).tolist() if is_whole else 30)
    axes.set_ylabel("episodes")


def _draw_shares(axes: Axes, amounts: Mapping[str, float]) -> None:
    total = sum(amounts.values()) or 1
    axes.barh([plain(name) for name in amounts], [amount / total for amount in amounts.values()])
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=9 if len(amounts) < 10 else 6)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_time_shares(axes: Axes, runs: Sequence[RunSummary]) -> None:
    seconds: dict[str, float] = collections.defaultdict(float)
    for line in (line for run in runs for line in run.metrics):
        for key in (key for key in line if key.startswith("share_") and is_run_metric(key)):
            part = key.removeprefix("share_").replace("_", " ")
            seconds[part] += (metric(line, key) or 0) * line.get("seconds", 0)
    _draw_shares(axes, seconds)


def _from_zero(axes: Axes) -> None:
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def _mark_empty(picture: Picture) -> None:
    for axes in picture.axes:
        if not axes.has_data():
            axes.text(0.5, 0.5, "not recorded", ha="center", color="grey", transform=axes.transAxes)
            axes.set_axis_off()
