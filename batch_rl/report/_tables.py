"""What a report's tables hold: a row per run, a row per experiment, and the table of games that papers print."""

import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batch_rl.console.wording import plain
from batch_rl.report._comparison import Comparison, ScoredExperiment
from batch_rl.report._results import Result
from batch_rl.report._runs import group_by, sticky_word
from batch_rl.report._statistics import AGGREGATES, Estimate

_NONE = "\N{EN DASH}"
_UNFINISHED = "* is from before the end of training, and is not ranked."

Row = dict[str, str | float | None]  # By column.


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]


def table_of(rows: Sequence[Row]) -> Table:
    return Table(list(rows[0]), [list(row.values()) for row in rows])


def run_row(result: Result) -> Row:
    """The columns of `--csv`."""
    run, manifest, score = result.run, result.run.manifest, result.score
    evaluated = run.points("eval_return") or [later.point for later in run.later]
    if result.is_later:
        evaluated = result.points
    return {
        "agent": manifest.agent,
        "subset": run.data.subset if run.data else None,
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
        "score": score.value if score else None,
        "reference_return": result.scale.reference,
        "score_iteration": score.iteration if score else None,
        "protocol": str(result.protocol) if score else None,
        "averaged": result.averaged,
    }


def later_table(comparison: Comparison) -> Table:
    """A row for each evaluation that `batch-rl evaluate` has kept."""
    rows = []
    for run in (result.run for result in comparison.results):
        for (epsilon, sticky_probability, noop_max), point, returns in run.later:
            protocol = f"{epsilon:g}", sticky_word(sticky_probability), noop_max
            spread = f"{np.std(returns):,.2f}", f"{min(returns):zg}", f"{max(returns):zg}"
            rows.append((run.name, point.iteration, *protocol, len(returns), f"{point.value:z,.2f}", *spread))
    header = "run,iteration,epsilon,sticky actions,no-ops,episodes,mean,deviation,min,max"
    return Table(header.split(","), rows)


def estimate_names(name: str) -> tuple[str, str, str]:
    """The columns of an `Estimate`."""
    return name, f"{name}_low", f"{name}_high"


def summary_table(comparison: Comparison) -> Table:
    """A row per experiment, for `--summary=FILE.csv`."""
    rows = []
    for experiment in comparison.experiments:
        seeds = [len(results) for results in experiment.counted.values()]
        row: Row = {"experiment": experiment.label}
        for name in AGGREGATES:
            row |= zip(estimate_names(name), experiment.aggregates.get(name, (None,) * 3), strict=True)
        row |= {
            "normalize": comparison.normalize,
            "evaluation": comparison.evaluation.text,
            "games": len(seeds),
            "runs": sum(seeds),
            "fewest_seeds": min(seeds, default=None),
            "most_seeds": max(seeds, default=None),
            "unfinished_runs": sum(not r.run.finished for own in experiment.results.values() for r in own),
            "games_left_out": " ".join(game for game in experiment.results if game not in experiment.counted),
            "group": comparison.groups.get(experiment),
        }
        rows.append(row)
    return table_of(rows)


def aggregate_table(comparison: Comparison) -> Table:
    """A row for each experiment that has aggregates."""
    rows = []
    for experiment in comparison.aggregated:
        sizes = str(len(experiment.counted)), str(sum(map(len, experiment.counted.values())))
        rows.append((comparison.marked(experiment), *sizes, *map(_worded, experiment.aggregates.values())))
    return Table(("experiment", "games", "runs", *AGGREGATES), rows)


def marks_caption(comparison: Comparison) -> str:
    """Explains the marks of `Comparison.marked`, if there are any."""
    groups = "Only experiments with the same letter have the same games and evaluation, and so can be ranked."
    marks = {groups: comparison.has_groups, _UNFINISHED: not all(e.is_final for e in comparison.aggregated)}
    return " ".join(text for text, shown in marks.items() if shown)


def _worded(estimate: Estimate) -> str:
    """Returns, for example, "0.52 (0.41, 0.60)"."""
    interval = "" if estimate.low is None else f" ({estimate.low:z.2f}, {estimate.high:z.2f})"
    return f"{estimate.value:z.2f}{interval}"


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
    experiments = comparison.experiments
    seeds = max((len(own) for experiment in experiments for own in experiment.averaged.values()), default=0)
    games = [_game_row(experiments, game, seeds) for game in comparison.games]
    aggregates = [_aggregate_row(comparison, name) for name in AGGREGATES if comparison.aggregated]
    if comparison.has_groups:
        aggregates.insert(0, [Cell("Group"), *(Cell(comparison.groups.get(e, _NONE)) for e in experiments)])
    cells = [cell for row in (*games, *aggregates) for cell in row[1:]]
    shown, has_bold = "".join(cell.text for cell in cells), any(cell.best for cell in cells)
    sentences = {
        f"Each game's row has the mean score of {seeds} seeds ± their standard deviation.": seeds > 1,
        comparison.method: True,
        "Brackets hold 95% stratified bootstrap intervals.": any(e.scores.has_spread for e in experiments),
        "In each row, the best of the finished experiments that were evaluated alike is bold.": has_bold,
        "Aggregates are ranked only within a group, which has the same games and evaluation.": comparison.has_groups,
        "n is the number of seeds where there are fewer.": "n=" in shown,
        _UNFINISHED: "*" in shown,
        "† is left out of the aggregates.": "†" in shown,
    }
    caption = " ".join(text for text, needed in sentences.items() if needed)
    return GameTable(["Game", *(experiment.label for experiment in experiments)], games, aggregates, caption)


def _best(
    values: Mapping[ScoredExperiment, float], kinds: Mapping[ScoredExperiment, Hashable]
) -> list[ScoredExperiment]:
    """The experiments with the highest value of their kind. If all of a kind have it, none stands out."""
    best = []
    for rivals in group_by(kinds, kinds.__getitem__).values():
        leaders = [one for one in rivals if values[one] == max(values[other] for other in rivals)]
        best += leaders if len(leaders) < len(rivals) else []
    return best


def _aggregate_row(comparison: Comparison, name: str) -> list[Cell]:
    sign = -1 if name == "optimality_gap" else 1
    best = _best({e: sign * e.aggregates[name].value for e in comparison.aggregated}, comparison.groups)
    cells = {
        e: Cell(_worded(e.aggregates[name]) + ("" if e.is_final else "*"), e in best)
        for e in comparison.aggregated
    }
    return [Cell(AGGREGATES[name]), *(cells.get(e, Cell(_NONE)) for e in comparison.experiments)]


def _game_row(experiments: Sequence[ScoredExperiment], game: str, seeds: int) -> list[Cell]:
    averaged = {e: e.averaged[game] for e in experiments if game in e.averaged}
    means = {e: statistics.fmean(result.value for result in own) for e, own in averaged.items()}
    best = _best(means, {e: own[0].conditions for e, own in averaged.items() if own[0].final})
    digits = 0 if any(abs(mean) >= 1000 for mean in means.values()) else 1
    cells = {}
    for experiment, results in averaged.items():
        text = f"{means[experiment]:z,.{digits}f}"
        text += f" ± {np.std([r.value for r in results], ddof=1):,.{digits}f}" if len(results) > 1 else ""
        text += f" (n={len(results)})" if len(results) < seeds else ""
        text += "" if results[0].final else "*"
        text += "" if game in experiment.counted else "†"
        cells[experiment] = Cell(text, experiment in best)
    return [Cell(plain(game)), *(cells.get(experiment, Cell(_NONE)) for experiment in experiments)]
