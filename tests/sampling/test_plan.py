"""The plan, on cases worked by hand."""

import numpy as np

from batch_rl.sampling.plan import consecutive, plan_sequences, plan_transitions
from batch_rl.storage.episode import STEP, TERMINAL, TRUNCATED

# One row goes on, one is terminal at once, and one is cut off at its second step. A 9 follows an ending.
STEPS = np.array(
    [
        [(1, 1, 0), (2, 2, 0), (3, 4, 0)],
        [(4, 8, TERMINAL), (9, 9, 0), (9, 9, TRUNCATED)],
        [(5, -1, 0), (6, 6, TRUNCATED), (9, 9, TERMINAL)],
    ],
    STEP,
)
FIRST = np.array([0, 10, 20])


def as_lists(plan):
    return {name: values.tolist() for name, values in plan._asdict().items()}


def test_a_return_stops_at_its_horizon_or_its_first_ending():
    assert as_lists(plan_transitions(STEPS, consecutive(FIRST, 2), 3, 0.5)) == {
        "frames": [[0, 1, 3, 4], [10, 11, 11, 12], [20, 21, 22, 23]],
        "action": [1, 4, 5],
        "reward": [3, 8, 2],
        "discount": [0.125, 0.5, 0.25],
        "terminal": [False, True, False],
        "truncated": [False, False, True],
    }


def test_the_states_of_one_step_share_their_frames():
    plan = plan_transitions(STEPS[:, :1], consecutive(FIRST, 2), 1, 0.5)
    assert plan.frames.tolist() == [[0, 1, 2], [10, 11, 12], [20, 21, 22]]
    assert (plan.reward.tolist(), plan.terminal.tolist()) == ([1, 8, -1], [False, True, False])


def test_a_window_is_padded_after_an_ending_or_the_end_of_its_range():
    assert as_lists(plan_sequences(STEPS, FIRST, np.array([2, 7, 7]), 2, 4)) == {
        "frames": [[0, 1, 2], [10, 11, 11], [20, 21, 22]],
        "action": [[1, 2, 0, 0], [4, 0, 0, 0], [5, 6, 0, 0]],
        "reward": [[1, 2, 0, 0], [8, 0, 0, 0], [-1, 6, 0, 0]],
        "timestep": [[0, 1, 0, 0], [10, 0, 0, 0], [20, 21, 0, 0]],
        "mask": [[True, True, False, False], [True, False, False, False], [True, True, False, False]],
    }
