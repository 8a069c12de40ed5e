"""Fills page.html.jinja, which makes one HTML page with no scripts and nothing to fetch."""

import base64
import functools
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import escape
from PIL import Image

from batch_rl.console.progress import tracked
from batch_rl.console.templates import fill_template
from batch_rl.console.wording import counted, plain
from batch_rl.report import _charts, _tables
from batch_rl.report._comparison import Comparison
from batch_rl.report._drawing import render
from batch_rl.report._figures import Plot
from batch_rl.report._results import Result
from batch_rl.report._runs import RunSummary
from batch_rl.runs.experiment import varying
from batch_rl.runs.short_paths import with_short_paths
from batch_rl.system.arrays import Array

_svg = functools.partial(render, kind="svg", inches=11)
_RUN_COLUMNS = (
    "experiment seed iterations data_steps train_return eval_return data_return score normalised_return path"
)
# Charts take about a second each. So a report with more than this many games has only the main panels of each, and
# one with more online experiments times games has no charts of their episodes.
_MOST_GAMES_IN_FULL = 12
_MOST_DATASET_CHARTS = 60


class _Dataset(NamedTuple):
    """What one online experiment logged in one game."""

    label: str
    runs: list[RunSummary]
    chart: bytes  # SVG.
    frames: list[Array]


class _Game(NamedTuple):
    name: str
    learning: bytes | None  # SVG.
    datasets: list[_Dataset]
    runs: _tables.Table
    made_by: dict[str, str | int | None]  # Of the first run.


def render_page(comparison: Comparison, plots: Sequence[Plot], notes: Sequence[str]) -> str:
    online = {(result.label, result.run.game) for result in comparison.results if not result.run.offline}
    brief, with_datasets = len(comparison.games) > _MOST_GAMES_IN_FULL, len(online) <= _MOST_DATASET_CHARTS
    names = tracked(comparison.games, "drawing the page")
    games = [_game(comparison, name, brief, with_datasets) for name in names]
    facts = [experiment.facts for experiment in comparison.experiments]
    different = varying(facts)
    return fill_template(
        "batch_rl.report",
        "page.html.jinja",
        _shown,
        counted=counted,
        comparison=comparison,
        notes=notes,
        aggregates=_tables.aggregate_table(comparison),
        marks=_tables.marks_caption(comparison),
        plots=plots,
        scores=_tables.game_table(comparison),
        scales=[
            (game, scale.random, scale.reference, scale.data or "published")
            for game, scale in comparison.scales.items()
            if not scale.problem
        ],
        later=_tables.later_table(comparison),
        different=[[name, *(one.get(name) for one in facts)] for name in different],
        shared=[(name, value) for name, value in facts[0].items() if name not in different],
        games=games,
        has_datasets=online and with_datasets,
        is_abridged=brief or not with_datasets,
        sampled_shards=_charts.SAMPLED_SHARDS,
    )


def _shown(value: object) -> str:
    """Returns the HTML of a value in the template. A picture becomes its file's bytes, in Base64."""
    match value:
        case None:
            return ""
        case bytes():
            return base64.b64encode(value).decode()
        case np.ndarray():
            Image.fromarray(value).save(png := io.BytesIO(), "png")
            return _shown(png.getvalue())
        case float():
            return f"{value:,.2f}"
        case int() if not isinstance(value, bool):
            return f"{value:,}"
        case _tables.Cell(text):
            return escape(text)
    return escape(plain(value))


def _game(comparison: Comparison, game: str, brief: bool, with_datasets: bool) -> _Game:
    by_experiment = {e: e.results[game] for e in comparison.experiments if game in e.results}
    results = [result for own in by_experiment.values() for result in own]
    datasets = [_dataset(own) for own in by_experiment.values() if with_datasets and not own[0].run.offline]
    # A dataset's own chart has all that there is to show of a run in which nothing learned.
    learned = not datasets or any(result.run.points("loss") for result in results)
    learning = _svg(lambda picture: _charts.draw_learning(picture, by_experiment, brief)) if learned else None
    rows = [_tables.run_row(result) for result in results]
    columns = [name for name in _RUN_COLUMNS.split() if any(row[name] is not None for row in rows)]
    runs = _tables.Table(columns, [[row[name] for name in columns] for row in rows])
    first = results[0].run.manifest
    made_by = {"ROM MD5": first.environment.rom_md5, **first.last_platform.facts()}
    if first.protocol:  # It quotes settings, which may hold paths.
        made_by["protocol"] = with_short_paths(first.protocol)
    return _Game(game, learning, datasets, runs, made_by)


def _dataset(results: Sequence[Result]) -> _Dataset:
    runs = [result.run for result in results]
    chart = _svg(lambda picture: _charts.draw_dataset(picture, runs))
    return _Dataset(results[0].label, runs, chart, list(_charts.sampled_frames(runs[0])))
