"""A report's tables: a row per run, a row per experiment, and the table of games that papers print."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batch_rl.console.table import table_lines
from batch_rl.console.wording import plain
from batch_rl.report._comparison import Comparison
from batch_rl.report._lettering import TEX_MACRO, tex_text
from batch_rl.report._results import Result
from batch_rl.report._runs import RunSummary, group_by, sticky_word
from batch_rl.report._statistics import AGGREGATES, Estimate

Row = dict[str, Any]
_NONE = "\N{EN DASH}"
_MOST_LATER_ROWS = 12  # In the terminal. The page has them all.


def run_row(result: Result) -> Row:
    run, manifest = result.run, result.run.manifest
    evaluated = run.points("eval_return") or [later.point for later in run.later]
    if result.is_later:
        evaluated = result.points
    return {
        "agent": manifest.agent,
        "subset": run.data and run.data.subset,
        "game": run.game,
        "seed": manifest.seed,
        "mode": "offline" if run.offline else "online",
        "sticky_actions": manifest.environment.sticky_probability > 0,
        "iterations": manifest.iterations,
        "data_steps": run.data.steps if run.offline and run.data else manifest.num_steps,
        "train_return": run.last("train_return"),
        "eval_return": evaluated[-1].value if evaluated else None,
        "data_return": run.data_return,
        "random_return": result.scale.random,
        "normalised_return": result.normalised,
        "train_steps_per_second": run.last("train_steps_per_second"),
        "path": run.name,
        "experiment": result.label,
        "finished": run.finished,
        "score": result.score and result.score.value,
        "reference_return": result.scale.reference,
        "score_iteration": result.score and result.score.iteration,
        "protocol": result.score and ", ".join(result.protocol.phrases),
        "averaged": result.averaged,
    }


def later_rows(results: Sequence[Result]) -> list[Row]:
    """A row for each evaluation that `batch-rl evaluate` has kept."""
    return [
        {
            "run": result.run.name,
            "iteration": point.iteration,
            "epsilon": f"{protocol.epsilon:g}",
            "sticky actions": sticky_word(protocol.sticky_probability),
            "no-ops": protocol.noop_max,
            "episodes": len(returns),
            "mean": f"{point.value:z,.2f}",
            "deviation": f"{np.std(returns):,.2f}",
            "min": f"{min(returns):zg}",
            "max": f"{max(returns):zg}",
        }
        for result in results
        for protocol, point, returns in result.run.later
    ]


def estimate_columns(name: str, estimate: Estimate | None) -> Row:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate or (None,) * 3, strict=True))


def experiment_rows(comparison: Comparison) -> list[Row]:
    rows = []
    for label, runs, _ in comparison.experiments:
        seeds = [len(results) for results in comparison.counted(label).values()]
        row: Row = {"experiment": label}
        for name in AGGREGATES:
            row |= estimate_columns(name, comparison.aggregates[name].get(label))
        rows.append(
            row
            | {
                "normalize": comparison.normalize,
                "evaluation": comparison.evaluation.text,
                "games": len(seeds),
                "runs": sum(seeds),
                "fewest_seeds": min(seeds, default=None),
                "most_seeds": max(seeds, default=None),
                "unfinished_runs": sum(not run.finished for run in runs),
                "games_left_out": " ".join(
                    sorted({run.game for run in runs} - comparison.counted(label).keys())
                ),
                "group": comparison.groups.get(label),
            }
        )
    return rows


def to_csv(rows: Sequence[Row]) -> str:
    def as_text(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run a name that starts like a formula, also after blanks or an unquoted separator.
        text = re.sub(r"(?<=;)(?=\s*[=+@-])", "'", plain(value))
        return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: as_text(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def format_estimate(estimate: Estimate | None) -> str:
    """Returns, for example, "0.52 (0.41, 0.60)"."""
    if estimate is None:
        return _NONE
    interval = "" if estimate.low is None else f" ({estimate.low:z.2f}, {estimate.high:z.2f})"
    return f"{estimate.value:z.2f}{interval}"


def aggregate_rows(comparison: Comparison) -> list[list[str]]:
    """For each experiment that has aggregates: its label, its numbers of games and runs, and the aggregates."""
    return [
        [
            comparison.marked(label),
            str(len(scores.by_game)),
            str(sum(map(len, scores.by_game.values()))),
            *(format_estimate(comparison.aggregates[name][label]) for name in AGGREGATES),
        ]
        for label, scores in comparison.scores.items()
    ]


def marks_caption(comparison: Comparison) -> str:
    """Explains the marks of `Comparison.marked`, if there are any."""
    groups = "Only experiments with the same letter have the same games and evaluation, and so can be ranked."
    unfinished = "* is from before the end of training, and is not ranked."
    marks = {groups: comparison.has_groups, unfinished: len(comparison.groups) < len(comparison.scores)}
    return " ".join(text for text, shown in marks.items() if shown)


def terminal_tables(comparison: Comparison) -> list[str]:
    """The lines of the aggregates and of the later evaluations, in aligned columns."""
    lines = []
    if comparison.scores:
        lines += table_lines([["experiment", "games", "runs", *AGGREGATES], *aggregate_rows(comparison)])
        lines += filter(None, [marks_caption(comparison)])
    if later := later_rows(comparison.results):
        rows = [list(map(plain, row.values())) for row in later[:_MOST_LATER_ROWS]]
        lines += ["Later evaluations:", *table_lines([list(later[0]), *rows])]
        lines += [f"The page has {len(later) - len(rows):,} more."] if len(later) > len(rows) else []
    return lines


class Cell(NamedTuple):
    text: str
    best: bool = False


class GameTable(NamedTuple):
    """A column per experiment. Each row begins with its name."""

    header: list[str]
    games: list[list[Cell]]  # Raw scores.
    aggregates: list[list[Cell]]  # Normalised ones.
    caption: str


def game_table(comparison: Comparison) -> GameTable:
    labels = comparison.labels
    seeds = max(len(comparison.averaged(label, game)) for label in labels for game in comparison.games)
    counted = {r.run for label in labels for results in comparison.counted(label).values() for r in results}
    games = [_game_row(comparison, game, seeds, counted) for game in comparison.games]
    aggregates = [_aggregate_row(comparison, name) for name in AGGREGATES] if comparison.scores else []
    if comparison.has_groups:
        aggregates.insert(
            0, [Cell("Group"), *(Cell(comparison.groups.get(label, _NONE)) for label in labels)]
        )
    cells = [cell for row in (*games, *aggregates) for cell in row[1:]]
    shown = "".join(cell.text for cell in cells)
    caption = {
        f"Each game's row has the mean score of {seeds} seeds ± their standard deviation.": seeds > 1,
        comparison.method: True,
        "Brackets hold 95% stratified bootstrap intervals.": any(
            s.has_spread for s in comparison.scores.values()
        ),
        "In each row, the best of the finished experiments that were evaluated alike is bold.": any(
            cell.best for cell in cells
        ),
        "Aggregates are ranked only within a group, which has the same games and evaluation.": comparison.has_groups,
        "n is the number of seeds where there are fewer.": "n=" in shown,
        "* is from before the end of training, and is not ranked.": "*" in shown,
        "† is left out of the aggregates.": "†" in shown,
    }
    return GameTable(
        ["Game", *labels], games, aggregates, " ".join(text for text in caption if caption[text])
    )


def _best(
    values: Mapping[str, float], kinds: Mapping[str, Hashable], choose: Callable[..., float]
) -> list[str]:
    """The labels with the best value of their kind. If all of a kind have it, none stands out."""
    best = []
    for labels in group_by(kinds, kinds.__getitem__).values():
        leaders = [label for label in labels if values[label] == choose(values[other] for other in labels)]
        best += leaders if len(leaders) < len(labels) else []
    return best


def _aggregate_row(comparison: Comparison, name: str) -> list[Cell]:
    estimates = comparison.aggregates[name]
    values = {label: estimate.value for label, estimate in estimates.items()}
    best = _best(values, comparison.groups, min if name == "optimality_gap" else max)
    row = [Cell(AGGREGATES[name])]
    for label in comparison.labels:
        mark = "*" if label in estimates and label not in comparison.groups else ""
        row.append(Cell(format_estimate(estimates.get(label)) + mark, label in best))
    return row


def _game_row(comparison: Comparison, game: str, seeds: int, counted: Container[RunSummary]) -> list[Cell]:
    cells = {label: results for label in comparison.labels if (results := comparison.averaged(label, game))}
    scores = {label: [r.score.value for r in results if r.score] for label, results in cells.items()}
    means = {label: statistics.fmean(values) for label, values in scores.items()}
    best = _best(means, {label: own[0].conditions for label, own in cells.items() if own[0].final}, max)
    digits = 0 if any(abs(mean) >= 1000 for mean in means.values()) else 1
    row = [Cell(plain(game))]
    for label in comparison.labels:
        if not (results := cells.get(label, [])):
            row.append(Cell(_NONE))
            continue
        text = f"{means[label]:z,.{digits}f}"
        text += f" ± {np.std(scores[label], ddof=1):,.{digits}f}" if len(results) > 1 else ""
        text += f" (n={len(results)})" if len(results) < seeds else ""
        text += "" if results[0].final else "*"
        text += "" if results[0].run in counted else "†"
        row.append(Cell(text, label in best))
    return row


def to_markdown(table: GameTable, notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", text)

    def line(cells: Sequence[Cell]) -> str:
        return (
            "| " + " | ".join(f"**{escaped(c.text)}**" if c.best else escaped(c.text) for c in cells) + " |"
        )

    lines = [
        line([Cell(name) for name in table.header]),
        "|---|" + "---:|" * (len(table.header) - 1),
        *map(line, (*table.games, *table.aggregates)),
        "",
        escaped(table.caption),
        *([""] if notes else []),
        *(f"- {escaped(note)}" for note in notes),
    ]
    return "\n".join(lines) + "\n"


def to_tex(table: GameTable, notes: Sequence[str]) -> str:
    """A `tabular` for \\input. Its caption and notes are comments, as a paper will want to word its own."""

    def number(cell: Cell) -> str:
        text = tex_text(cell.text.replace("-", "\N{MINUS SIGN}"))
        return f"\\textbf{{{text}}}" if cell.best else text

    def lines(rows: Sequence[Sequence[Cell]]) -> list[str]:
        return [" & ".join([tex_text(name.text), *map(number, cells)]) + r" \\" for name, *cells in rows]

    def heading(label: str) -> str:
        # A line for each setting keeps the columns narrow. A comma in brackets is part of a value.
        parts = [tex_text(part) for part in re.split(r", (?![^(]*\))", label)]
        return parts[0] if len(parts) == 1 else "\\shortstack[r]{" + r"\\".join(parts) + "}"

    tabular = [
        f"\\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        " & ".join(map(heading, table.header)) + r" \\",
        r"\midrule",
        *lines(table.games),
        *([r"\midrule", *lines(table.aggregates)] if table.aggregates else []),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    preamble = [
        r"% Needs \usepackage{booktabs}.",
        f"% Caption: {tex_text(table.caption)}",
        *(f"% Note: {tex_text(note)}" for note in notes),
    ]
    if any(r"\scriptorlatin{" in line for line in (*preamble, *tabular)):
        preamble += [
            r"% Other scripts are spelt in Latin letters. With fonts for them, add \newcommand{\scriptorlatin}[2]{#1}.",
            f"{TEX_MACRO}%",
        ]
    return "\n".join([*preamble, *tabular]) + "\n"
