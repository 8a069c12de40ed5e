"""What a reader must know before trusting a comparison: what was left out, and what is not like for like."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from batch_rl.console.wording import counted, plain
from batch_rl.report._comparison import Comparison
from batch_rl.report._results import Result
from batch_rl.report._runs import FULL_TIME_LIMIT, group_by


def notes_on(comparison: Comparison, unstarted: Sequence[str], copies: Mapping[str, str]) -> list[str]:
    """A sentence or two for each caveat.

    `unstarted` names the folders that the launcher made and no run has begun in. `copies` names each copy's run.
    """
    notes = [
        *_folders(comparison, unstarted, copies),
        *_unfinished(comparison),
        *_left_out(comparison),
        *_unequal_seeds(comparison),
        *_protocols(comparison),
        *_unlike_runs(comparison),
        *_unlike_lengths(comparison),
        *_unlike_references(comparison),
    ]
    return [plain(note) for note in notes]


def _listed(names: Iterable[str], most: int = 4, separator: str = "; ") -> str:
    unique = list(dict.fromkeys(names))
    return separator.join(unique[:most]) + f"{separator}and {len(unique) - most:,} more" * (
        len(unique) > most
    )


def _name(result: Result) -> str:
    seed = result.run.manifest.seed
    return f"{result.label} on {result.run.game}" + f", seed {seed}" * (seed is not None)


def _progress(result: Result) -> str:
    run = result.run
    if run.finished:
        return f"{_name(result)} (last evaluated in iteration {result.points[-1].iteration})"
    return f"{_name(result)} ({run.iterations} of {run.manifest.planned_iterations} iterations)"


def _folders(comparison: Comparison, unstarted: Sequence[str], copies: Mapping[str, str]) -> Iterator[str]:
    if unstarted:
        yield f"Not started: {counted(len(unstarted), 'run')}. {_listed(unstarted)}."
    if copies:
        yield f"Counted once: {_listed(f'{copy} is a copy of {run}' for copy, run in copies.items())}."
    if runs := [result.run for result in comparison.results if result.run.refused]:
        files = counted(sum(run.refused for run in runs), "file")
        folders = _listed(f"{run.name}/evaluations" for run in runs)
        yield f"Passed over, as damaged or of other weights: {files} in {folders}."


def _unfinished(comparison: Comparison) -> Iterator[str]:
    early = [result for result in comparison.results if result.score and not result.final]
    if runs := [result for result in early if not result.averaged]:
        names = _listed(map(_progress, runs))
        yield f"Unfinished, and not averaged with the others: {counted(len(runs), 'run')}. {names}."
    if runs := [result for result in early if result.averaged]:
        names = _listed(map(_progress, runs))
        yield (
            f"Unfinished, and not ranked: {counted(len(runs), 'run')}. {names}. An experiment's are scored at one "
            "iteration. To rank all at iteration N, pass --evaluation=N."
        )


def _left_out(comparison: Comparison) -> Iterator[str]:
    unscored = [result for result in comparison.results if result.score is None]
    if runs := [result for result in unscored if not result.run.scores]:
        advice = (
            " `batch-rl evaluate RUN` adds one."
            if any(r.run.offline and r.run.iterations for r in runs)
            else ""
        )
        yield f"Left out, with no evaluation: {counted(len(runs), 'run')}. {_listed(map(_name, runs))}.{advice}"
    if runs := [result for result in unscored if result.points]:
        yield f"Left out, with no such evaluation: {counted(len(runs), 'run')}. {_listed(map(_name, runs))}."
    if runs := [result for result in unscored if result.run.scores and not result.points]:
        names = (f"{_name(r)} (needs {', '.join(r.protocol.phrases)})" for r in runs)
        yield f"Left out, as not evaluated like the other seeds: {counted(len(runs), 'run')}. {_listed(names)}."
    unscaled = (result for result in comparison.results if result.scale.problem)
    for problem, runs in group_by(unscaled, lambda result: result.scale.problem).items():
        games = ", ".join(sorted({result.run.game for result in runs}))
        labels = {result.label for result in runs}
        whose = f" of {_listed(r.label for r in runs)}" if len(labels) < len(comparison.labels) else ""
        yield f"Left out of the aggregates, because {problem}: {games} ({counted(len(runs), 'run')}{whose})."


def _unequal_seeds(comparison: Comparison) -> Iterator[str]:
    sizes = {
        (label, game): len(comparison.averaged(label, game))
        for label in comparison.labels
        for game in comparison.games
    }
    most = max(sizes.values())
    if short := [f"{label} has {size} on {game}" for (label, game), size in sizes.items() if 0 < size < most]:
        yield (
            f"Unequal numbers of seeds: others have {most}, but {_listed(short)}. A game with more seeds weighs more "
            "in the IQM, the optimality gap and the profile."
        )
    games = {game for scores in comparison.scores.values() for game in scores.by_game}
    gaps = {label: sorted(games - scores.by_game.keys()) for label, scores in comparison.scores.items()}
    if lacking := [f"{label} lacks {_listed(gap, 3, ', ')}" for label, gap in gaps.items() if gap]:
        yield f"Aggregates over different games are not ranked against each other: {_listed(lacking)}."
    if single := [label for label, scores in comparison.scores.items() if not scores.has_spread]:
        yield f"One seed per game gives no interval: {_listed(single)}."


def _protocols(comparison: Comparison) -> Iterator[str]:
    scored = [result for result in comparison.results if result.averaged]
    if labels := [result.label for result in scored if result.protocol.epsilon is None]:
        yield f"Scored by training returns, which include exploration, for want of evaluations: {_listed(labels)}."
    if later := [f"{r.label} ({', '.join(r.protocol.phrases)})" for r in scored if r.is_later]:
        yield f"Scored by later evaluations: {_listed(later)}."
    unlike: dict[str, list[str]] = {}  # The labels, by what sets their conditions apart on some game.
    for results in group_by(scored, lambda result: result.run.game).values():
        shared = set.intersection(*(set(result.conditions) for result in results))
        for result in results:
            if own := ", ".join(phrase for phrase in result.conditions if phrase not in shared):
                unlike.setdefault(own, []).append(result.label)
    if unlike:
        kinds = (f"{own} ({_listed(labels, 2)})" for own, labels in unlike.items())
        yield f"Evaluated differently, and so not ranked against each other: {_listed(kinds)}."


def _unlike_runs(comparison: Comparison) -> Iterator[str]:
    spans, uneven, mixed = [], [], []
    scored = (result for result in comparison.results if result.averaged)
    for label, results in group_by(scored, lambda result: result.label).items():
        iterations = {result.points[-1].iteration for result in results if result.final}
        if not comparison.evaluation.is_fixed and len(iterations) > 1:
            spans.append(f"{label} ({min(iterations)} to {max(iterations)})")
        for game, seeds in group_by((result.run for result in results), lambda run: run.game).items():
            amounts = [run.data.steps for run in seeds if run.data and run.data.steps] or [0]
            if max(amounts) > 2 * min(amounts):
                uneven.append(f"{label} on {game}")
            origins = {run.data_name for run in seeds}, {run.places.first_policy for run in seeds}
            if any(len(names - {""}) > 1 for names in origins):
                mixed.append(f"{label} on {game}")
    if spans:
        yield f"Runs of one experiment end at different iterations: {_listed(spans)}. See --evaluation."
    if mixed:
        yield f"Averaged as seeds, though their data or first policies are from different folders: {_listed(mixed)}."
    if uneven:
        yield f"Some seeds learned from over twice as much data as others: {_listed(uneven)}."


def _unlike_lengths(comparison: Comparison) -> Iterator[str]:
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


def _unlike_references(comparison: Comparison) -> Iterator[str]:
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
