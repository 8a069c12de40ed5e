"""Aggregates as in Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice"."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import trim_mean

_RESAMPLES = 2_000


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%. None with one seed per game, which shows no spread.


def interquartile_mean(scores_by_game: Sequence[Sequence[float]]) -> Estimate:
    """The mean of the middle half of all runs, with a bootstrap that resamples seeds within each game."""
    value = float(trim_mean(np.concatenate(scores_by_game), 0.25))
    if all(len(scores) == 1 for scores in scores_by_game):
        return Estimate(value, None)
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(scores, (_RESAMPLES, len(scores))) for scores in scores_by_game])
    low, high = np.percentile(trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return Estimate(value, (float(low), float(high)))
