"""Lays the report out as one HTML page, with no scripts and nothing to fetch."""

import html
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from batch_rl.runs.experiment import experiment_settings
from batch_rl.system.wording import counted
from batch_rl.tools.report import _charts
from batch_rl.tools.report._runs import RunSummary, table_row
from batch_rl.tools.report._statistics import interquartile_mean

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 1120px;
       margin: 24px auto; padding: 0 16px }
h2 { border-bottom: 1px solid #d0d7de; padding-bottom: 4px; margin-top: 28px }
h3 { margin-bottom: 4px } p, summary { color: #57606a } nav a { margin-right: 12px }
.table { overflow-x: auto } table { border-collapse: collapse; font-size: 13px }
th, td { padding: 3px 12px 3px 0; text-align: left; border-bottom: 1px solid #eaeef2 }
.chart { width: 100% } .frame { width: 126px; image-rendering: pixelated; margin: 4px 4px 0 0 }
"""
_COLUMNS = (
    "agent",
    "subset",
    "seed",
    "iterations",
    "data_steps",
    "train_return",
    "eval_return",
    "data_return",
    "normalised_return",
    "path",
)
_ATARI_FIELDS = (
    "frame_skip",
    "observation_shape",
    "stack_size",
    "max_episode_steps",
    "sticky_probability",
    "mode",
    "difficulty",
    "noop_max",
)

Key = TypeVar("Key", bound=Hashable)


def _group(runs: Iterable[RunSummary], key: Callable[[RunSummary], Key]) -> dict[Key, list[RunSummary]]:
    groups: dict[Key, list[RunSummary]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


def _experiments(runs: Sequence[RunSummary]) -> dict[str, list[RunSummary]]:
    """Runs that differ only in game and seed, under a label that tells them from the others."""

    def title(run: RunSummary) -> str:
        sticky = run.manifest.environment.sticky_probability > 0 or run.manifest.environment.kind != "atari"
        subset = f" on {run.source['subset']} data" if run.source else ""
        tuned = ", fine-tuned" * bool(
            run.manifest.parents.get("weights") or run.source.get("initial_weights")
        )
        return f"{run.manifest.agent}{subset}{tuned}{'' if sticky else ', no sticky actions'}"

    def settings(run: RunSummary) -> frozenset[tuple[str, str]]:
        own = {**experiment_settings(run.manifest), **run.data_kind}
        own.pop("Runner.seed", None)
        if (spec := run.manifest.environment).kind == "atari":  # Elsewhere these come with the game.
            own |= {f"environment.{name}": str(getattr(spec, name)) for name in _ATARI_FIELDS}
            own["environment.full_action_space"] = run.manifest.settings.get(
                "Environment.full_action_space", "False"
            )
        return frozenset(own.items())

    labelled = {}
    for name, namesakes in _group(runs, title).items():
        variants = _group(namesakes, settings)
        first = next(iter(variants))
        for number, (own, group) in enumerate(variants.items(), 1):
            changes = [f"{key.partition('.')[2]} {value}" for key, value in sorted(own - first)]
            extra = ", ".join(changes) if 0 < len(changes) <= 2 else f"variant {number}"
            labelled[name if number == 1 else f"{name} ({extra})"] = group
    return labelled


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}"
    return "" if value is None else f"{value:,}" if type(value) is int else html.escape(str(value))


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    head = "".join(f"<th>{html.escape(name.replace('_', ' '))}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{_cell(value)}</td>' for value in row)}</tr>" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


def _image(kind: str, url: str, description: str) -> str:
    return f'<img class="{kind}" alt="{html.escape(description)}" src="{url}">'


def _details(label: str, runs: Sequence[RunSummary]) -> str:
    rows = [table_row(run) for run in runs]
    columns = [name for name in _COLUMNS if any(row[name] is not None for row in rows)]
    manifest = runs[0].manifest
    spec = manifest.environment
    facts = {"game": spec.game, "sticky probability": spec.sticky_probability, "ROM MD5": spec.rom_md5}
    settings = {**facts, **manifest.settings, **(manifest.shards[-1].platform if manifest.shards else {})}
    settings.pop("Runner.seed", None)
    return (
        f"<details><summary>Runs and settings of {html.escape(label)}</summary>"
        f"{_table(columns, ([row[name] for name in columns] for row in rows))}"
        f"{_table(('setting', 'value'), settings.items())}</details>"
    )


def _learning(experiments: dict[str, list[RunSummary]]) -> str:
    chart = _charts.learning_chart(experiments)
    return _image("chart", chart, "The loss and its metrics") if chart else ""


def _online_section(label: str, runs: Sequence[RunSummary]) -> str:
    steps = sum(run.manifest.num_steps for run in runs)
    frames = "".join(
        _image("frame", _charts.frame_image(frame), "A logged frame") for frame in runs[0].frames
    )
    return (
        f"<h3>{html.escape(label)}: {counted(len(runs), 'run')}, {steps:,} steps</h3>"
        f"{_image('chart', _charts.online_chart(runs), f'Curves and distributions of {label}')}"
        f"{_learning({label: list(runs)})}<div>{frames}</div>{_details(label, runs)}"
    )


def _offline_summary(experiments: dict[str, list[RunSummary]]) -> str:
    estimates, rows, left_out = {}, [], 0
    for label, runs in experiments.items():
        scores: dict[str, list[float]] = {}
        for run in runs:
            if (score := run.normalised_return) is None:
                left_out += 1
            else:
                scores.setdefault(run.game, []).append(score)
        if scores:
            estimates[label] = estimate = interquartile_mean(list(scores.values()))
            interval = (
                "{:.2f} to {:.2f}".format(*estimate.interval) if estimate.interval else "needs more seeds"
            )
            rows.append((label, len(scores), sum(map(len, scores.values())), estimate.value, interval))
    note = (
        f" Left out: {counted(left_out, 'run')} with no evaluation, with data no better than random play, "
        "with imported data, whose rewards are clipped, or in an environment that only its own code can play."
    )
    text = (
        "<h2>Offline agents</h2><p>Each run's last policy, scaled so that random play is 0 and the mean return of "
        "its data is 1. Interquartile mean over games and seeds, with a 95% stratified bootstrap interval."
        f"{note if left_out else ''}</p>"
    )
    if not estimates:
        return text
    header = ("agent", "games", "runs", "interquartile mean", "95% interval")
    return (
        text + _image("chart", _charts.summary_chart(estimates), "Normalised returns") + _table(header, rows)
    )


def render_page(runs: Sequence[RunSummary], on_progress: Callable[[float], None]) -> str:
    online = _experiments([run for run in runs if not run.source])
    offline = _experiments([run for run in runs if run.source])
    games = sorted({run.game for run in runs})
    links = "".join(f'<a href="#game{number}">{html.escape(game)}</a> ' for number, game in enumerate(games))
    parts = [f"<nav>{links}</nav>" * (len(games) > 1), _offline_summary(offline) if offline else ""]
    for number, game in enumerate(games):
        on_progress(number / len(games))

        def of_game(
            experiments: dict[str, list[RunSummary]], game: str = game
        ) -> dict[str, list[RunSummary]]:
            own = {label: [run for run in group if run.game == game] for label, group in experiments.items()}
            return {label: group for label, group in own.items() if group}

        parts.append(f'<h2 id="game{number}">{html.escape(game)}</h2>')
        parts += [_online_section(label, group) for label, group in of_game(online).items()]
        if learners := of_game(offline):
            parts.append(
                f"<h3>Offline agents</h3>{_image('chart', _charts.offline_chart(learners), 'Offline curves')}"
            )
            parts += [_learning(learners), *(_details(label, group) for label, group in learners.items())]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<link rel="icon" href="data:,"><title>batch_rl report</title><style>{_STYLE}</style><h1>batch_rl report</h1>'
        f"{''.join(parts)}<p>Episode and action statistics come from up to 12 shards of each run, spread evenly. "
        "Frames are from the first run, early to late.</p></html>\n"
    )
