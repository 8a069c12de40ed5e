"""Aggregates of normalised scores, as in Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice".

Every interval is a 95% percentile bootstrap that is stratified by game: it resamples each game's runs, and never
the games. So it says how the result would vary with new seeds on these same games.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import trim_mean

from batch_rl.system.arrays import Array

AGGREGATES = {"mean": "Mean", "median": "Median", "iqm": "IQM", "optimality_gap": "Optimality gap"}
_RESAMPLES = 5_000


class Estimate(NamedTuple):
    value: float
    low: float | None  # The interval's ends are None with one run per game, which shows no spread.
    high: float | None


def _estimate(values: Array, has_spread: bool) -> Estimate:
    """`values` has a statistic of the real runs, and then the same statistic of each resample."""
    if not has_spread:
        return Estimate(float(values[0]), None, None)
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))


class Scores:
    """One experiment's normalised scores, with a list of runs for each game. The lists may differ in length."""

    def __init__(self, by_game: Mapping[str, Sequence[float]], seed: int = 0):
        self.by_game = {game: np.array(scores, float) for game, scores in by_game.items()}
        self.has_spread = any(len(scores) > 1 for scores in by_game.values())
        self._seed = seed

    @functools.cached_property
    def _picks(self) -> dict[str, Array]:
        """For each game, which run stands in each place, as (1 + resamples, runs). Row 0 is the real runs."""
        rng = np.random.default_rng(self._seed)
        sizes = {game: len(scores) for game, scores in self.by_game.items()}
        return {
            game: np.vstack([np.arange(size), rng.integers(size, size=(_RESAMPLES, size))], dtype=np.int32)
            for game, size in sizes.items()
        }

    @functools.cached_property
    def counts(self) -> dict[str, Array]:
        """For each game, how often each resample holds each run, as (1 + resamples, runs)."""
        return {
            game: np.stack([(picks == run).sum(1) for run in range(picks.shape[1])], 1, dtype=np.float32)
            for game, picks in self._picks.items()
        }

    def aggregate(self, name: str) -> Estimate:
        """The mean and the median are of the games' means. The other two pool all runs."""
        games = [scores[self._picks[game]] for game, scores in self.by_game.items()]
        statistics: dict[str, Callable[[], Array]] = {
            "mean": lambda: np.mean([runs.mean(1) for runs in games], 0),
            "median": lambda: np.median([runs.mean(1) for runs in games], 0),
            "iqm": lambda: trim_mean(np.hstack(games), 0.25, axis=1),
            "optimality_gap": lambda: 1 - np.minimum(np.hstack(games), 1).mean(1),
        }
        return _estimate(statistics[name](), self.has_spread)

    def profile(self, thresholds: Array) -> list[Estimate]:
        """The share of all runs that score above each threshold."""
        scores = np.concatenate(list(self.by_game.values()))
        above = np.hstack(list(self.counts.values())) @ (scores[:, None] > thresholds).astype(float)
        return [_estimate(column / len(scores), self.has_spread) for column in above.T]


def profile_thresholds(experiments: Sequence[Scores]) -> Array:
    """The scores at which profiles are drawn. They skip the outer 5% of runs, as a few games dwarf the rest."""
    pooled = np.concatenate([runs for scores in experiments for runs in scores.by_game.values()])
    low = min(0, np.quantile(pooled, 0.05, method="lower"))
    high = max(1, np.quantile(pooled, 0.95, method="higher"))
    margin = (high - low) / 50
    return np.linspace(low - margin, high + margin, 105)


def improvement(first: Scores, second: Scores) -> Estimate:
    """The chance that a run of `first` beats a run of `second` on a game that both have, with ties as half.

    The two must share a game, and have different seeds, so that they are resampled independently.
    """
    chances, has_spread = [], False
    for game in (game for game in first.by_game if game in second.by_game):
        wins = (np.sign(first.by_game[game][:, None] - second.by_game[game]) + 1) / 2
        chances.append(((first.counts[game] @ wins) * second.counts[game]).sum(1) / wins.size)
        has_spread |= wins.size > 1
    return _estimate(np.mean(chances, 0), has_spread)
