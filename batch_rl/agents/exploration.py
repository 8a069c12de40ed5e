"""Turns a network's preferences into actions and their probabilities, in numpy.

*Preferences* are the (N, A) numbers that the greedy action maximises, for N states and A actions. They are
usually the Q-values.
"""

import bisect
import functools
import itertools

import numpy as np

from batch_rl.agents.parts import bindable
from batch_rl.system.arrays import Array


def linear_epsilon(step: int, warmup_steps: int, decay_steps: int, final: float) -> float:
    """Returns epsilon at `step`. It is 1 during the warm-up, and then falls linearly to `final`."""
    left = (warmup_steps + decay_steps - step) / decay_steps if decay_steps else float(step < warmup_steps)
    return 1.0 if left >= 1 else final + (1 - final) * max(left, 0.0)


@bindable
def epsilon_greedy(preferences: Array, epsilon: float) -> Array:
    """Returns probabilities (N, A) that choose the best action, or with probability `epsilon` a uniform one."""
    return _epsilon_table(preferences.shape[1], epsilon)[preferences.argmax(axis=1)]


@functools.lru_cache(maxsize=4)
def _epsilon_table(num_actions: int, epsilon: float) -> Array:
    """Row a holds the probabilities when a is the best action."""
    return epsilon / num_actions + (1 - epsilon) * np.eye(num_actions)


def draw_actions(probabilities: Array, uniform: list[float]) -> tuple[list[int], list[float]]:
    """Samples an action from each row of `probabilities` (N, A), given N `uniform` draws from [0, 1).

    Returns the actions and the probability of each. It uses lists, which are faster than numpy at this size.
    """
    actions, chances = [], []
    for row, draw in zip(probabilities.tolist(), uniform, strict=True):
        cumulative = list(itertools.accumulate(row))
        actions.append(bisect.bisect_right(cumulative, draw * cumulative[-1]))
        chances.append(row[actions[-1]])
    return actions, chances


def draw_epsilon_greedy(
    preferences: Array, epsilon: float, uniform: list[float]
) -> tuple[list[int], list[float]]:
    """Returns `draw_actions(epsilon_greedy(preferences, epsilon), uniform)`, with less work."""
    rows, actions, chances = _cumulative_rows(preferences.shape[1], epsilon), [], []
    for best, draw in zip(preferences.argmax(axis=1).tolist(), uniform, strict=True):
        row, cumulative = rows[best]
        actions.append(action := bisect.bisect_right(cumulative, draw * cumulative[-1]))
        chances.append(row[action])
    return actions, chances


@functools.lru_cache(maxsize=4)
def _cumulative_rows(num_actions: int, epsilon: float) -> list[tuple[list[float], list[float]]]:
    table = _epsilon_table(num_actions, epsilon)
    return list(zip(table.tolist(), table.cumsum(axis=1).tolist(), strict=True))
