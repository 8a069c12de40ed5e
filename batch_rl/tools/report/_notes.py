"""What a reader must know before trusting a comparison: what was left out, and what is not like for like."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from batch_rl.dataset.layout import RunFolder
from batch_rl.system.wording import counted, plain
from batch_rl.tools.report._comparison import Comparison, Result
from batch_rl.tools.report._experiments import first_policy, group_by

_FULL_TIME_LIMIT = 27_000  # Steps, which the published scores allow a game.


def notes_on(comparison: Comparison, unstarted: Sequence[RunFolder] = ()) -> list[str]:
    """A sentence or two for each caveat. `unstarted` are folders that the launcher made, and no run has begun in."""
    notes = [
        *_unfinished(comparison, unstarted),
        *_left_out(comparison),
        *_unequal_seeds(comparison),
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


def _unfinished(comparison: Comparison, unstarted: Sequence[RunFolder]) -> Iterator[str]:
    if runs := [result for result in comparison.results if result.score and not result.run.finished]:
        names = (
            f"{_name(r)} ({r.run.iterations} of {r.run.manifest.planned_iterations} iterations)" for r in runs
        )
        yield f"Unfinished, and counted as far as each has come: {counted(len(runs), 'run')}. {_listed(names)}."
    if unstarted:
        yield f"Not started: {counted(len(unstarted), 'run')}. {_listed(str(run.root) for run in unstarted)}."


def _left_out(comparison: Comparison) -> Iterator[str]:
    if runs := [result for result in comparison.results if result.score is None]:
        reason = "no evaluation" if comparison.evaluation.text in ("last", "best") else "no such evaluation"
        yield f"Left out, with {reason}: {counted(len(runs), 'run')}. {_listed(map(_name, runs))}."
    unscaled = (result for result in comparison.results if result.scale.problem)
    for problem, runs in group_by(unscaled, lambda result: result.scale.problem).items():
        games = ", ".join(sorted({result.run.game for result in runs}))
        labels = {result.label for result in runs}
        whose = f" of {_listed(r.label for r in runs)}" if len(labels) < len(comparison.labels) else ""
        yield f"Left out of the aggregates, because {problem}: {games} ({counted(len(runs), 'run')}{whose})."


def _unequal_seeds(comparison: Comparison) -> Iterator[str]:
    sizes = {
        (label, game): sum(result.score is not None for result in comparison.cell(label, game))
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
        yield f"The aggregates are over different games, and do not compare: {_listed(lacking)}."
    if single := [label for label, scores in comparison.scores.items() if not scores.has_spread]:
        yield f"One seed per game gives no interval: {_listed(single)}."


def _unlike_runs(comparison: Comparison) -> Iterator[str]:
    scored = [result for result in comparison.results if result.score]
    if labels := [result.label for result in scored if result.run.score_metric == "train_return"]:
        yield f"Never evaluated, and so scored by training returns, which include exploration: {_listed(labels)}."
    spans, repeated, uneven, mixed = [], [], [], []
    for label, results in group_by(scored, lambda result: result.label).items():
        iterations = {r.score.iteration for r in results if r.score and r.run.finished}
        if comparison.evaluation.is_latest and len(iterations) > 1:
            spans.append(f"{label} ({min(iterations)} to {max(iterations)})")
        for game, seeds in group_by(results, lambda result: result.run.game).items():
            amounts = [steps for result in seeds if (steps := result.run.data.get("steps"))] or [0]
            uneven += [f"{label} on {game}"] * (max(amounts) > 2 * min(amounts))
            mixed += [f"{label} on {game}"] * any(
                len({origin(result.run) for result in seeds} - {""}) > 1
                for origin in (attrgetter("data_family"), first_policy)
            )
            copies = group_by(seeds, lambda r: (r.run.manifest.seed, r.score, r.run.data_return))
            repeated += [_name(same[0]) for same in copies.values() if len(same) > 1]
    if spans:
        yield f"Runs of one experiment end at different iterations: {_listed(spans)}. See --evaluation."
    if mixed:
        yield (
            f"Averaged as seeds, though their data or first policies are from different folders: {_listed(mixed)}. "
            "If those are different experiments, report them apart."
        )
    if uneven:
        yield f"Some seeds learned from over twice as much data as others: {_listed(uneven)}."
    if repeated:
        yield f"Counted more than once, as several folders hold the same run: {_listed(repeated)}."


def _unlike_lengths(comparison: Comparison) -> Iterator[str]:
    """Offline experiments are compared with each other by their updates, and online ones by their steps."""
    fixed = comparison.evaluation.text.isdecimal()  # Then what a run did after that iteration does not count.
    for offline, axis in ((True, "updates"), (False, "steps")):
        results = (result for result in comparison.results if result.run.offline == offline)
        lengths = {}
        for label, group in group_by(results, lambda result: result.label).items():
            if ends := [
                r.run.position(r.score if fixed else r.run.scores[-1], axis) for r in group if r.score
            ]:
                lengths[label] = max(ends)
        ranked = sorted((length, label) for label, length in lengths.items())
        if ranked and ranked[-1][0] > 1.2 * ranked[0][0]:
            extremes = (f"{label} has {length:,.0f}" for length, label in (ranked[0], ranked[-1]))
            yield f"The experiments trained for different numbers of {axis}: {_listed(extremes)}."


def _changes_the_game(result: Result) -> bool:
    """Whether a run binds a setting with which it may be evaluated in another game than its data's."""
    settings = result.run.manifest.settings
    limit = settings.get("Runner.max_steps_per_episode", "None")
    capped = limit.isdecimal() and int(limit) < _FULL_TIME_LIMIT
    return result.run.offline and (
        capped or "Environment.mode" in settings or "Environment.difficulty" in settings
    )


def _unlike_references(comparison: Comparison) -> Iterator[str]:
    scaled = [result for result in comparison.results if result.normalised is not None]
    if comparison.normalize in ("human", "dqn"):
        limits = {r.label: r.run.manifest.environment.max_episode_steps or _FULL_TIME_LIMIT for r in scaled}
        if capped := [label for label, limit in limits.items() if limit < _FULL_TIME_LIMIT]:
            yield f"Games end sooner than the {_FULL_TIME_LIMIT:,} steps that the reference had: {_listed(capped)}."
        return
    if changed := [result.label for result in scaled if _changes_the_game(result)]:
        yield f"Evaluated with a time limit, mode or difficulty that may not be their data's: {_listed(changed)}."
    if any(
        len({result.scale.reference for result in results}) > 1 and len({r.label for r in results}) > 1
        for results in group_by(scaled, lambda result: (result.run.game, result.run.manifest.seed)).values()
    ):
        yield (
            "The experiments learned from different data, so each is measured against its own. For one scale, pass "
            "--normalize=human or --normalize=dqn."
        )
