"""A report's tables: a row per run, a row per experiment, and the table of games that papers print."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batch_rl.system.wording import plain
from batch_rl.tools.report._comparison import Comparison, Result
from batch_rl.tools.report._statistics import AGGREGATES, Estimate

Row = dict[str, Any]
_TEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"±": r"$\pm$", "†": r"$^\dagger$", "\N{MINUS SIGN}": "$-$"},
}


def run_row(result: Result) -> Row:
    run, manifest = result.run, result.run.manifest
    return {
        "agent": manifest.agent,
        "subset": run.data.get("subset"),
        "game": run.game,
        "seed": manifest.seed,
        "mode": "offline" if run.offline else "online",
        "sticky_actions": manifest.environment.sticky_probability > 0,
        "iterations": manifest.iterations,
        "data_steps": run.data.get("steps", 0) if run.offline else manifest.num_steps,
        "train_return": run.last("train_return"),
        "eval_return": run.last("eval_return"),
        "data_return": run.data_return,
        "random_return": result.scale.random,
        "normalised_return": result.normalised,
        "train_steps_per_second": run.last("train_steps_per_second"),
        "path": str(run.folder.root),
        "experiment": result.label,
        "finished": run.finished,
        "score": result.score and result.score.value,
        "reference_return": result.scale.reference,
    }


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
        return "\N{EN DASH}"
    interval = "" if estimate.low is None else f" ({estimate.low:z.2f}, {estimate.high:z.2f})"
    return f"{estimate.value:z.2f}{interval}"


def terminal_table(comparison: Comparison) -> str:
    """The aggregates of each experiment that has any, in aligned columns."""
    rows = [["experiment", "games", "runs", *AGGREGATES]]
    for label, scores in comparison.scores.items():
        sizes = [str(len(scores.by_game)), str(sum(map(len, scores.by_game.values())))]
        rows.append([label, *sizes, *(format_estimate(comparison.aggregates[n][label]) for n in AGGREGATES)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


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
    scored = {
        game: {label: [r for r in comparison.cell(label, game) if r.score] for label in labels}
        for game in comparison.games
    }
    seeds = max(len(results) for cells in scored.values() for results in cells.values())
    games = [_game_row(game, cells, seeds) for game, cells in scored.items()]
    aggregates = []
    for name, title in AGGREGATES.items() if comparison.scores else ():
        estimates = comparison.aggregates[name]
        best = _best(
            {label: e.value for label, e in estimates.items()}, min if name == "optimality_gap" else max
        )
        cells = (Cell(format_estimate(estimates.get(label)), label in best) for label in labels)
        aggregates.append([Cell(title), *cells])
    shown = "".join(cell.text for row in games for cell in row[1:])
    caption = [
        f"Each game's row has the mean score of {seeds} seeds ± their standard deviation." * (seeds > 1),
        comparison.method,
        "Brackets hold 95% stratified bootstrap intervals."
        * any(s.has_spread for s in comparison.scores.values()),
        "The best of each row is bold." * (len(labels) > 1),
        "n is the number of seeds where there are fewer." * ("n=" in shown),
        "* includes an unfinished run." * ("*" in shown),
        "† is left out of the aggregates, wholly or in part." * ("†" in shown),
    ]
    return GameTable(["Game", *labels], games, aggregates, " ".join(filter(None, caption)))


def _best(values: Mapping[str, float], choose: Callable[..., float]) -> list[str]:
    """The labels with the best value. If all have it, none stands out."""
    best = [label for label, value in values.items() if value == choose(values.values())]
    return best if len(best) < len(values) else []


def _game_row(game: str, cells: Mapping[str, Sequence[Result]], seeds: int) -> list[Cell]:
    scores = {
        label: [r.score.value for r in results if r.score] for label, results in cells.items() if results
    }
    means = {label: float(np.mean(values)) for label, values in scores.items()}
    best = _best(means, max)
    digits = 0 if any(abs(mean) >= 1000 for mean in means.values()) else 1
    row = [Cell(plain(game))]
    for label, results in cells.items():
        if not results:
            row.append(Cell("\N{EN DASH}"))
            continue
        text = f"{means[label]:z,.{digits}f}"
        text += f" ± {np.std(scores[label], ddof=1):,.{digits}f}" if len(results) > 1 else ""
        text += f" (n={len(results)})" * (len(results) < seeds)
        text += "*" * any(not result.run.finished for result in results)
        text += "†" * any(result.scale.problem for result in results)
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

    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", "".join(_TEX.get(char, char) for char in text)).replace(
            "\N{EN DASH}", "--"
        )

    def number(cell: Cell) -> str:
        text = escaped(cell.text.replace("-", "\N{MINUS SIGN}"))
        return f"\\textbf{{{text}}}" if cell.best else text

    def lines(rows: Sequence[Sequence[Cell]]) -> list[str]:
        return [" & ".join([escaped(name.text), *map(number, cells)]) + r" \\" for name, *cells in rows]

    def heading(label: str) -> str:
        # A line for each setting keeps the columns narrow. A comma in brackets is part of a value.
        parts = [escaped(part) for part in re.split(r", (?![^(]*\))", label)]
        return parts[0] if len(parts) == 1 else "\\shortstack[r]{" + r"\\".join(parts) + "}"

    text = [
        r"% Needs \usepackage{booktabs}.",
        f"% Caption: {escaped(table.caption)}",
        *(f"% Note: {escaped(note)}" for note in notes),
        f"\\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        " & ".join(map(heading, table.header)) + r" \\",
        r"\midrule",
        *lines(table.games),
        *([r"\midrule", *lines(table.aggregates)] if table.aggregates else []),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(text) + "\n"
