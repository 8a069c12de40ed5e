"""The report's pictures, each as a data URL."""

import base64
import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from PIL import Image

from batch_rl.runs.metrics import is_run_metric
from batch_rl.system.arrays import Array
from batch_rl.system.wording import plain
from batch_rl.tools.report._runs import RunSummary, data_levels
from batch_rl.tools.report._statistics import Estimate

_MOST_PANELS = 40
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "batch_rl",
    "text.parse_math": False,  # Names are text, even with a $ in them.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def _url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


@contextlib.contextmanager
def _figure(out: io.BytesIO, rows: int, columns: int, height: float = 2.6) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, height * rows), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False).ravel()
        figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})


def _curves(axes: Any, runs: Sequence[RunSummary], key: str, label: str | None = None) -> None:
    """Each seed and their mean: in a colour per seed, or with a `label` all in one colour."""
    curves = [(run, *run.curve(key)) for run in runs if len(run.curve(key)[0])]
    if not curves:
        return
    shared = min(len(steps) for _, steps, _ in curves)  # The mean stops where the shortest run does.
    mean = np.mean([(steps[:shared], values[:shared]) for _, steps, values in curves], axis=0)
    style = {"marker": "o" if shared < 12 else None, "markersize": 3}
    single = len(curves) == 1
    name = label or (
        f"seed {curves[0][0].manifest.seed}" if single and curves[0][0].manifest.seed is not None else "mean"
    )
    (line,) = axes.plot(*mean, linewidth=2, label=name, zorder=3, color=None if label else "black", **style)
    for run, steps, values in () if single else curves:
        look = (
            {"color": line.get_color(), "alpha": 0.3}
            if label
            else {"label": f"seed {run.manifest.seed}", "alpha": 0.7}
        )
        axes.plot(steps, values, linewidth=1, **look, **style)
    axes.set_xlabel("steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _time_shares(axes: Any, runs: Sequence[RunSummary]) -> None:
    seconds: dict[str, float] = {}
    for record in (record for run in runs for record in run.metrics):
        for key in (key for key in record if key.startswith("share_")):
            part = key.removeprefix("share_").replace("_", " ")
            seconds[part] = seconds.get(part, 0) + record[key] * record["seconds"]
    axes.barh(list(seconds), np.array(list(seconds.values())) / (sum(seconds.values()) or 1), color="C0")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_title("Where the time went")


def _mark_empty(panels: Sequence[Any]) -> None:
    for axes in panels:
        if not axes.has_data():
            axes.text(0.5, 0.5, "not recorded", ha="center", color="grey", transform=axes.transAxes)
            axes.set_axis_off()


def online_chart(runs: Sequence[RunSummary]) -> str:
    """One experiment's seeds on one game."""
    out = io.BytesIO()
    with _figure(out, 2, 4) as panels:
        train, evaluation, returns, lengths, actions, epsilon, speed, shares = panels
        for axes, key, title in (
            (train, "train_return", "Training return"),
            (evaluation, "eval_return", "Evaluation return"),
            (epsilon, "epsilon", "Epsilon"),
            (speed, "train_steps_per_second", "Training steps per second"),
        ):
            _curves(axes, runs, key)
            axes.set_title(title)
        speed.set_ylim(0, 1.1 * speed.get_ylim()[1])
        if train.has_data() and len(runs) <= 8:
            train.legend(ncols=2, columnspacing=0.8, handlelength=1.2)
        for axes, name in ((returns, "returns"), (lengths, "lengths")):
            values = np.concatenate([getattr(run, name) for run in runs])
            if len(values):
                whole = np.ptp(values) < 60 and (values == values.round()).all()
                axes.hist(
                    values, np.arange(values.min() - 0.5, values.max() + 1) if whole else 30, color="C0"
                )
            axes.set(title=f"Episode {name}", ylabel="episodes")
        lengths.set_xlabel("steps")
        counts = np.sum([run.action_counts for run in runs], axis=0)
        actions.barh(runs[0].manifest.environment.action_names, counts / max(1, counts.sum()), color="C0")
        actions.invert_yaxis()
        actions.tick_params(axis="y", labelsize=9 if len(counts) < 10 else 6)
        actions.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        actions.set_title("Action shares")
        _time_shares(shares, runs)
        _mark_empty(panels)
    return _url("svg+xml", out.getvalue())


def offline_chart(groups: Mapping[str, Sequence[RunSummary]]) -> str:
    """One game's offline agents, against the data that they learned from."""
    runs = [run for group in groups.values() for run in group]
    out = io.BytesIO()
    with _figure(out, 1, 3, height=3.2) as panels:
        returns, speed, shares = panels
        for label, group in groups.items():
            _curves(returns, group, "eval_return", label)
            _curves(speed, group, "updates_per_second", label)
        for (name, level), dashes in zip(data_levels(runs).items(), itertools.cycle(("--", ":", "-."))):
            returns.axhline(level, color="grey", linestyle=dashes, label=f"data ({name})")
        returns.legend()
        returns.set_title("Evaluation return")
        speed.set(title="Updates per second", ylim=(0, 1.1 * speed.get_ylim()[1]))
        _time_shares(shares, runs)
        _mark_empty(panels)
    return _url("svg+xml", out.getvalue())


def learning_chart(groups: Mapping[str, Sequence[RunSummary]]) -> str | None:
    """A panel for the loss, and for each other metric of the learner's. None if nothing learned."""
    records = (record for group in groups.values() for run in group for record in run.metrics)
    names = [name for name in dict.fromkeys(itertools.chain(*records)) if not is_run_metric(name)]
    names = sorted(names, key=lambda name: name != "loss")[:_MOST_PANELS]
    if not names:
        return None
    out = io.BytesIO()
    with _figure(out, -(-len(names) // 4), 4, height=2.2) as panels:
        for axes, name in zip(panels, names, strict=False):
            for (label, group), colour in zip(groups.items(), itertools.cycle(TABLEAU_COLORS)):
                axes.set_prop_cycle(
                    color=[colour]
                )  # A group keeps its colour where another lacks the metric.
                _curves(axes, group, name, label)
            axes.set_title(plain(name))
        if len(groups) > 1:
            panels[0].legend()
        _mark_empty(panels[: len(names)])
        for axes in panels[len(names) :]:
            axes.set_axis_off()
    return _url("svg+xml", out.getvalue())


def summary_chart(estimates: Mapping[str, Estimate]) -> str:
    out = io.BytesIO()
    with _figure(out, 1, 1, height=0.9 + 0.3 * len(estimates)) as (axes,):
        for row, estimate in enumerate(estimates.values()):
            if estimate.interval:
                axes.plot(
                    estimate.interval, [row, row], linewidth=8, alpha=0.35, color="C0", solid_capstyle="butt"
                )
            axes.plot(estimate.value, row, "o", color="C0")
        for level in (0, 1):
            axes.axvline(level, color="grey", linestyle="--", linewidth=1)
        axes.set_yticks(range(len(estimates)), list(estimates))
        axes.set(
            ylim=(len(estimates) - 0.5, -0.5), xlabel="normalised return (0 is random play, 1 is the data)"
        )
    return _url("svg+xml", out.getvalue())


def frame_image(frame: Array) -> str:
    out = io.BytesIO()
    Image.fromarray(frame).save(out, "png")
    return _url("png", out.getvalue())
