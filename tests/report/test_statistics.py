import json

import numpy as np
import pytest
from helpers import run_with

from batch_rl.report._statistics import AGGREGATES, Scores, improvement

RLIABLE = """
import json, sys, numpy as np
from rliable import library, metrics
np.random.seed(0)
first, second, thresholds = map(np.array, json.loads(sys.argv[1]))
functions = [getattr(metrics, f"aggregate_{name}") for name in ("mean", "median", "iqm", "optimality_gap")]
found = [
    library.get_interval_estimates({"x": first}, lambda scores: np.array([f(scores) for f in functions]), reps=2000),
    library.create_performance_profile({"x": first}, thresholds),
    library.get_interval_estimates({"x": (first, second)}, metrics.probability_of_improvement, reps=600),
]
print(json.dumps(np.hstack([np.vstack([values["x"], ends["x"]]) for values, ends in found]).T.tolist()))
"""


def test_aggregates_by_hand():
    scores = Scores({"a": [0], "b": [0.5], "c": [3], "d": [100]})
    assert [scores.aggregate(name) for name in AGGREGATES] == [
        (v, None, None) for v in (25.875, 1.75, 1.75, 0.375)
    ]
    assert [share.value for share in scores.profile(np.array([-1, 0.5, 100]))] == [1, 0.5, 0]
    # Seeds are resampled within each game, so games that differ from each other alone give no spread.
    assert Scores({"a": [1, 1], "b": [5, 5]}).aggregate("iqm") == (3, 3, 3)
    assert Scores({"a": [0, 1]}).aggregate("iqm") == (0.5, 0, 1)


def test_games_count_equally_in_the_mean_whatever_their_seeds():
    assert Scores({"a": [0, 0, 0], "b": [1]}).aggregate("mean") == (0.5, 0.5, 0.5)


def test_improvement_by_hand():
    first, second = Scores({"a": [1, 3], "b": [5], "c": [9]}, 0), Scores({"a": [1, 2], "b": [0]}, 1)
    assert improvement(first, second).value == (2.5 / 4 + 1) / 2  # In game a: a tie, a loss and two wins.


@pytest.mark.slow
def test_against_rliable():
    rng = np.random.default_rng(0)
    first, second = (
        rng.normal(np.linspace(0, 1.5, 8), 0.4, (runs, 8)).round(1) for runs in (5, 3)
    )  # With ties.
    thresholds = np.array([0, 0.5, 1])
    theirs = np.array(
        run_with("rliable", RLIABLE, json.dumps([a.tolist() for a in (first, second, thresholds)]))
    )
    one, other = (Scores(dict(enumerate(runs.T)), seed) for seed, runs in enumerate((first, second)))
    ours = np.array([*map(one.aggregate, AGGREGATES), *one.profile(thresholds), improvement(one, other)])
    np.testing.assert_allclose(ours[:, 0], theirs[:, 0], atol=1e-12)
    # The ends differ by the luck of the resamples. Each interval is over 0.1 wide.
    np.testing.assert_allclose(ours[:, 1:], theirs[:, 1:], atol=0.026)
    assert (theirs[:, 2] - theirs[:, 1] > 0.1).all()
