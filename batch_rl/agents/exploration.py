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


def draw_actions(probabilities: Array, uniform: Array) -> tuple[list[int], list[float]]:
    """Samples an action from each row of `probabilities` (N, A), given `uniform` (N,) draws from [0, 1).

    Returns the actions and the probability of each. It uses lists, which are faster than numpy at this size.
    """
    actions, chances = [], []
    for row, draw in zip(probabilities.tolist(), uniform.tolist(), strict=True):
        cumulative = list(itertools.accumulate(row))
        actions.append(bisect.bisect_right(cumulative, draw * cumulative[-1]))
        chances.append(row[actions[-1]])
    return actions, chances
