"""What a reader must know before trusting a comparison: what was left out, and what is not like for like."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from batch_rl.console.wording import counted, plain
from batch_rl.report._comparison import Comparison
from batch_rl.report._results import Result
from batch_rl.report._runs import FULL_TIME_LIMIT, group_by


def notes_on(comparison: Comparison, unstarted: Sequence[str]) -> list[str]:
    """Returns a sentence or two for each caveat. `unstarted` names the folders in which no run has begun."""
    notes = [f"Not started: {counted(len(unstarted), 'run')}. {_listed(unstarted)}."] if unstarted else []
    for check in (_files, _unfinished, _left_out, _seeds, _protocols, _unlike_runs, _lengths, _references):
        notes += check(comparison)
    return [plain(note) for note in notes]


def _listed(names: Iterable[str], most: int = 4, separator: str = "; ") -> str:
    unique = list(dict.fromkeys(names))
    rest = [f"and {len(unique) - most:,} more"] if len(unique) > most else []
    return separator.join(unique[:most] + rest)


def _name(result: Result) -> str:
    seed = result.run.manifest.seed
    return f"{result.label} on {result.run.game}" + ("" if seed is None else f", seed {seed}")


def _runs(results: Sequence[Result], name: Callable[[Result], str] = _name) -> str:
    return f"{counted(len(results), 'run')}. {_listed(map(name, results))}."


def _progress(result: Result) -> str:
    run = result.run
    if run.finished:
        return f"{_name(result)} (last evaluated in iteration {result.points[-1].iteration})"
    return f"{_name(result)} ({run.iterations} of {run.manifest.planned_iterations} iterations)"


def _files(comparison: Comparison) -> Iterator[str]:
    runs = [result.run for result in comparison.results]
    if copies := [f"{copy} is a copy of {run.name}" for run in runs for copy in run.copies]:
        yield f"Counted once: {_listed(copies)}."
    if folders := [f"{run.name}/evaluations" for run in runs if run.refused]:
        files = counted(sum(run.refused for run in runs), "file")
        yield f"Passed over, as damaged or of other weights: {files} in {_listed(folders)}."


def _unfinished(comparison: Comparison) -> Iterator[str]:
    early = [result for result in comparison.results if result.score and not result.final]
    if runs := [result for result in early if not result.averaged]:
        yield f"Unfinished, and not averaged with the others: {_runs(runs, _progress)}"
    if runs := [result for result in early if result.averaged]:
        yield (
            f"Unfinished, and not ranked: {_runs(runs, _progress)} An experiment's are scored at one iteration. To "
            "rank all at iteration N, pass --evaluation=N."
        )


def _left_out(comparison: Comparison) -> Iterator[str]:
    unscored = [result for result in comparison.results if result.score is None]
    if runs := [result for result in unscored if not result.run.scores]:
        has_policy = any(result.run.offline and result.run.iterations for result in runs)
        advice = " `batch-rl evaluate RUN` adds one." if has_policy else ""
        yield f"Left out, with no evaluation: {_runs(runs)}{advice}"
    if runs := [result for result in unscored if result.points]:
        yield f"Left out, with no such evaluation: {_runs(runs)}"
    if runs := [result for result in unscored if result.run.scores and not result.points]:
        names = _runs(runs, lambda result: f"{_name(result)} (needs {result.protocol})")
        yield f"Left out, as not evaluated like the other seeds: {names}"
    unscaled = (result for result in comparison.results if result.scale.problem)
    for problem, runs in group_by(unscaled, lambda result: result.scale.problem).items():
        games = ", ".join(sorted({result.run.game for result in runs}))
        labels = dict.fromkeys(result.label for result in runs)
        whose = f" of {_listed(labels)}" if len(labels) < len(comparison.experiments) else ""
        yield f"Left out of the aggregates, because {problem}: {games} ({counted(len(runs), 'run')}{whose})."


def _seeds(comparison: Comparison) -> Iterator[str]:
    sizes = {(e.label, game): len(own) for e in comparison.experiments for game, own in e.averaged.items()}
    most = max(sizes.values(), default=0)
    if short := [f"{label} has {size} on {game}" for (label, game), size in sizes.items() if size < most]:
        yield (
            f"Unequal numbers of seeds: others have {most}, but {_listed(short)}. A game with more seeds weighs more "
            "in the IQM, the optimality gap and the profile."
        )
    games = {game for experiment in comparison.aggregated for game in experiment.counted}
    gaps = {e.label: sorted(games - e.counted.keys()) for e in comparison.aggregated}
    if lacking := [f"{label} lacks {_listed(gap, 3, ', ')}" for label, gap in gaps.items() if gap]:
        yield f"Aggregates over different games are not ranked against each other: {_listed(lacking)}."
    if single := [e.label for e in comparison.aggregated if not e.scores.has_spread]:
        yield f"One seed per game gives no interval: {_listed(single)}."


def _protocols(comparison: Comparison) -> Iterator[str]:
    scored = [result for result in comparison.results if result.averaged]
    if labels := [result.label for result in scored if result.protocol.epsilon is None]:
        yield f"Scored by training returns, which include exploration, for want of evaluations: {_listed(labels)}."
    if later := [f"{result.label} ({result.protocol})" for result in scored if result.is_later]:
        yield f"Scored by later evaluations: {_listed(later)}."
    unlike: dict[str, list[str]] = {}  # The labels, by what sets their conditions apart on some game.
    for results in group_by(scored, lambda result: result.run.game).values():
        shared = set.intersection(*(set(result.conditions) for result in results))
        for result in results:
            if own := ", ".join(phrase for phrase in result.conditions if phrase not in shared):
                unlike.setdefault(own, []).append(result.label)
    if kinds := [f"{own} ({_listed(labels, 2)})" for own, labels in unlike.items()]:
        yield f"Evaluated differently, and so not ranked against each other: {_listed(kinds)}."


def _unlike_runs(comparison: Comparison) -> Iterator[str]:
    spans, uneven, mixed = [], [], []
    for experiment in comparison.experiments:
        ends = {r.points[-1].iteration for own in experiment.averaged.values() for r in own if r.final}
        if len(ends) > 1 and not comparison.evaluation.is_fixed:
            spans.append(f"{experiment.label} ({min(ends)} to {max(ends)})")
        for game, results in experiment.averaged.items():
            seeds = [result.run for result in results]
            amounts = [run.data.steps for run in seeds if run.data and run.data.steps]
            if amounts and max(amounts) > 2 * min(amounts):
                uneven.append(f"{experiment.label} on {game}")
            origins = {run.places.data for run in seeds}, {run.places.first_policy for run in seeds}
            if any(len(names - {""}) > 1 for names in origins):
                mixed.append(f"{experiment.label} on {game}")
    if spans:
        yield f"Runs of one experiment end at different iterations: {_listed(spans)}. See --evaluation."
    if mixed:
        yield f"Averaged as seeds, though their data or first policies are from different folders: {_listed(mixed)}."
    if uneven:
        yield f"Some seeds learned from over twice as much data as others: {_listed(uneven)}."


def _lengths(comparison: Comparison) -> Iterator[str]:
    """Offline experiments are compared with each other by their updates, and online ones by their steps."""
    fixed = comparison.evaluation.is_fixed
    for offline, axis in ((True, "updates"), (False, "steps")):
        results = (result for result in comparison.results if result.final and result.run.offline == offline)
        lengths = {}
        for label, group in group_by(results, lambda result: result.label).items():
            if ends := [r.run.position(r.score if fixed else r.points[-1], axis) for r in group if r.score]:
                lengths[label] = max(ends)
        ranked = sorted((length, label) for label, length in lengths.items())
        if ranked and ranked[-1][0] > 1.2 * ranked[0][0]:
            extremes = (f"{label} has {length:,.0f}" for length, label in (ranked[0], ranked[-1]))
            yield f"The experiments trained for different numbers of {axis}: {_listed(extremes)}."


def _references(comparison: Comparison) -> Iterator[str]:
    scaled = [result for result in comparison.results if result.normalised is not None]
    if comparison.normalize in ("human", "dqn"):
        limits = {r.label: r.run.manifest.environment.max_episode_steps or FULL_TIME_LIMIT for r in scaled}
        if capped := [label for label, limit in limits.items() if limit < FULL_TIME_LIMIT]:
            yield f"Games end sooner than the {FULL_TIME_LIMIT:,} steps that the reference had: {_listed(capped)}."
        return
    if changed := [result.label for result in scaled if result.run.changes_the_game]:
        yield f"Evaluated with a time limit, mode or difficulty that may not be their data's: {_listed(changed)}."
    scales = {game: comparison.scales[game] for game in comparison.games_of_several_data}
    if best := [f"{scale.reference:,.1f} on {game} ({scale.data})" for game, scale in scales.items()]:
        yield f"The best data, which all are measured against: {_listed(best)}."
