"""Lays the report out as one HTML page, with no scripts and nothing to fetch."""

import base64
import html
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from PIL import Image

from batch_rl.console.wording import counted, plain
from batch_rl.report import _charts
from batch_rl.report._comparison import Comparison
from batch_rl.report._experiments import varying
from batch_rl.report._figures import plots_across_games
from batch_rl.report._results import Result
from batch_rl.report._runs import SAMPLED_SHARDS, RunSummary, read_play
from batch_rl.report._statistics import AGGREGATES
from batch_rl.report._tables import Cell, aggregate_rows, game_table, later_rows, marks_caption, run_row
from batch_rl.runs.short_paths import with_short_paths
from batch_rl.system.arrays import Array

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 1120px;
       margin: 24px auto; padding: 0 16px }
h2 { border-bottom: 1px solid #d0d7de; padding-bottom: 4px; margin-top: 28px }
h3 { margin-bottom: 4px } p, summary { color: #57606a } nav a { margin-right: 8px }
.notes { background: #fff8e1; border-left: 4px solid #e0a800; padding: 8px 12px 8px 28px; overflow-wrap: anywhere }
.table { overflow-x: auto; margin: 8px 0 } table { border-collapse: collapse; font-size: 13px }
th, td { padding: 3px 14px 3px 0; text-align: left; border-bottom: 1px solid #eaeef2 }
th { vertical-align: bottom } td { white-space: nowrap }
tr > :first-child { position: sticky; left: 0; background: #fff }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)); gap: 16px 24px;
         align-items: start; margin-top: 16px }
.chart { width: 100% } .frame { width: 126px; image-rendering: pixelated; margin: 4px 4px 0 0 }
"""
_RUN_COLUMNS = (
    "experiment",
    "seed",
    "iterations",
    "data_steps",
    "train_return",
    "eval_return",
    "data_return",
    "score",
    "normalised_return",
    "path",
)
# Charts take about a second each. So a report with more than this many games has only the main panels of each, and
# one with more online experiments times games has no charts of their episodes.
_MOST_GAMES_IN_FULL = 12
_MOST_DATASET_CHARTS = 60


def render_page(comparison: Comparison, notes: Sequence[str], on_progress: Callable[[float], None]) -> str:
    games = comparison.games
    datasets = {(result.label, result.run.game) for result in comparison.results if not result.run.offline}
    brief, with_datasets = len(games) > _MOST_GAMES_IN_FULL, len(datasets) <= _MOST_DATASET_CHARTS
    sizes = (len(comparison.labels), "experiment"), (len(games), "game"), (len(comparison.results), "run")
    parts = [
        f"<p>{', '.join(counted(*size) for size in sizes)}. {_text(comparison.method)}</p>",
        f'<ul class="notes">{"".join(f"<li>{_text(note)}" for note in notes)}</ul>' * bool(notes),
        _across_games(comparison),
        _by_game(comparison),
        _later(comparison),
        _settings(comparison),
    ]
    for number, game in enumerate(games):
        on_progress(number / len(games))
        parts.append(
            f'<h2 id="game{number}">{_text(game)}</h2>{_game(comparison, game, brief, with_datasets)}'
        )
    if datasets and with_datasets:
        parts.append(
            f"<p>Episode and action statistics come from up to {SAMPLED_SHARDS} shards of each run, spread evenly. "
            "Frames are from the first run, early to late.</p>"
        )
    if brief or not with_datasets:
        parts.append(
            "<p>A report on fewer games also shows every metric, and what each online run logged.</p>"
        )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>batch_rl report</title><style>{_STYLE}</style><h1>batch_rl report</h1>'
        f"{''.join(parts)}</html>\n"
    )


def _across_games(comparison: Comparison) -> str:
    if not comparison.scores:
        return ""
    table = _table(("Experiment", "Games", "Runs", *AGGREGATES.values()), aggregate_rows(comparison))
    plots = (
        _chart(plot.render("svg"), plot.name.replace("_", " ")) for plot in plots_across_games(comparison)
    )
    return (
        "<h2>Across games</h2><p>IQM is the mean of the middle half of all runs. The optimality gap is how far runs "
        "fall short of 1 on average, so lower is better. Brackets, bars and bands are 95% intervals, from a bootstrap "
        f"over each game's seeds. {_text(marks_caption(comparison))}</p>{table}"
        f'<div class="plots">{"".join(plots)}</div>'
    )


def _by_game(comparison: Comparison) -> str:
    table = game_table(comparison)
    links = " ".join(f'<a href="#game{n}">{_text(game)}</a>' for n, game in enumerate(comparison.games))
    scales = [
        (game, scale.random, scale.reference, scale.data or "published")
        for game, scale in comparison.scales.items()
        if not scale.problem
    ]
    parts = [f"<h2>Scores by game</h2><p>{_text(table.caption)}</p>{_table(table.header, table.games)}"]
    if scales:
        parts.append(_details("Each game's scale", _table(("Game", "0 is", "1 is", "Source"), scales)))
    if len(comparison.games) > 1:
        parts.append(f"<nav>Curves: {links}</nav>")
    return "".join(parts)


def _later(comparison: Comparison) -> str:
    if not (rows := later_rows(comparison.results)):
        return ""
    return (
        "<h2>Later evaluations</h2><p>The returns that <code>batch-rl evaluate</code> found. Iterations count from 0."
        f"</p>{_table([name.capitalize() for name in rows[0]], (row.values() for row in rows))}"
    )


def _settings(comparison: Comparison) -> str:
    facts = [experiment.facts for experiment in comparison.experiments]
    different = varying(facts)
    rows = ([name, *(one.get(name) for one in facts)] for name in different)
    shared = ((name, value) for name, value in facts[0].items() if name not in different)
    return (
        "<h2>Settings</h2>"
        + _details(
            f"What differs: {counted(len(different), 'setting')}", _table(("", *comparison.labels), rows)
        )
        * bool(different)
        + _details("What all runs share", _table(("Setting", "Value"), shared))
    )


def _game(comparison: Comparison, game: str, brief: bool, with_datasets: bool) -> str:
    cells = {label: comparison.cell(label, game) for label in comparison.labels}
    groups = {label: [result.run for result in results] for label, results in cells.items()}
    online = {label: runs for label, runs in groups.items() if runs and not runs[0].offline and with_datasets}
    parts = []
    # A dataset's own chart has all that there is to show of a run in which nothing learned.
    if not online or any(run.last("loss") is not None for runs in groups.values() for run in runs):
        parts.append(_chart(_charts.learning_chart(cells, brief), f"Scores and metrics on {game}"))
    parts += [_dataset(label, runs) for label, runs in online.items()]
    return "".join(parts) + _runs([result for results in cells.values() for result in results])


def _dataset(label: str, runs: Sequence[RunSummary]) -> str:
    plays, steps = [read_play(run) for run in runs], sum(run.manifest.num_steps for run in runs)
    return (
        f"<h3>Logged by {_text(label)}: {counted(len(runs), 'run')}, {steps:,} steps</h3>"
        f"{_chart(_charts.dataset_chart(runs, plays), f'Curves and distributions of {label}')}"
        f"<div>{''.join(map(_frame, plays[0].frames))}</div>"
    )


def _runs(results: Sequence[Result]) -> str:
    rows = [run_row(result) for result in results]
    columns = [name for name in _RUN_COLUMNS if any(row[name] is not None for row in rows)]
    table = _table(
        [name.replace("_", " ") for name in columns], ([row[name] for name in columns] for row in rows)
    )
    manifest = results[0].run.manifest
    made_by = {"ROM MD5": manifest.environment.rom_md5}
    made_by |= {name: str(value) for name, value in manifest.last_platform.facts().items()}
    if manifest.protocol:  # It quotes settings, which may hold paths.
        made_by["protocol"] = with_short_paths(manifest.protocol)
    return _details(counted(len(rows), "run"), table + _table(("What made the first", ""), made_by.items()))


def _text(value: object) -> str:
    return html.escape(plain(value))


def _cell(value: Any) -> str:
    if isinstance(value, Cell):
        return f"<b>{_text(value.text)}</b>" if value.best else _text(value.text)
    if isinstance(value, float):
        return f"{value:,.2f}"
    return "" if value is None else f"{value:,}" if type(value) is int else _text(value)


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{_cell(value)}</td>' for value in row)}</tr>" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


def _details(summary: str, content: str) -> str:
    return f"<details><summary>{_text(summary)}</summary>{content}</details>"


def _image(style: str, kind: str, data: bytes, description: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return f'<img class="{style}" alt="{_text(description)}" src="{source}">'


def _chart(svg: bytes, description: str) -> str:
    return _image("chart", "svg+xml", svg, description)


def _frame(frame: Array) -> str:
    out = io.BytesIO()
    Image.fromarray(frame).save(out, "png")
    return _image("frame", "png", out.getvalue(), "A logged frame")
