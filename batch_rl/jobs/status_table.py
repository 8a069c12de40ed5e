"""Shows the states of runs as a table, for `batch-rl status` and for the launcher."""

import collections
from collections.abc import Sequence

from batch_rl.console.table import table_lines
from batch_rl.console.wording import format_duration, plain
from batch_rl.jobs.status import RunState


def format_table(runs: Sequence[RunState], max_rows: int | None = None) -> str:
    """Formats a row for each run, under a heading for each setting of a sweep, and then a line of totals.

    `max_rows` counts the headings too. When rows must be left out, those of running and failed runs are kept.
    """
    shown = set(runs) if max_rows is None else _most_urgent(runs, max_rows)
    settings: dict[str, list[RunState]] = {"": []}  # Runs that are in no sweep come first.
    for run in runs:
        settings.setdefault(run.setting, []).append(run)
    header = ["run", "state", "iterations", "steps/s", "return", "left", ""]
    heading, *rest = table_lines([header, *map(_cells, shown)], right=[2, 3, 4, 5])
    lines, row_of = [heading], dict(zip(shown, rest, strict=True))
    for setting, group in settings.items():
        rows = [row_of[run] for run in group if run in shown]
        if setting and rows:
            lines.append(f"{plain(setting)}: {_totals(group)}")
        lines += rows
    return "\n".join([*lines, _totals(runs)])


def _most_urgent(runs: Sequence[RunState], max_rows: int) -> set[RunState]:
    shown: set[RunState] = set()
    headings: set[str] = set()
    for run in sorted(runs, key=lambda run: {"running": 0, "failed": 1}.get(run.state, 2)):
        headings |= {run.setting} - {""}
        if shown and len(shown) + 1 + len(headings) > max_rows:
            break
        shown.add(run)
    return shown


def _cells(run: RunState) -> list[str]:
    name = f"  {run.name[len(run.setting) + 1 :]}" if run.setting else run.name
    progress = f"{run.iteration}/{run.num_iterations}" if run.num_iterations else str(run.iteration)
    rate = "" if run.steps_per_second is None else f"{run.steps_per_second:,.0f}"
    score = "" if run.latest_return is None else f"{run.latest_return:,.1f}"
    left = "" if run.seconds_left is None else format_duration(run.seconds_left)
    return [name, run.state, progress, rate, score, left, " ".join(run.detail.split())]


def _totals(runs: Sequence[RunState]) -> str:
    counts = collections.Counter(run.state for run in runs)
    return ", ".join(f"{count} {state}" for state, count in counts.items())
