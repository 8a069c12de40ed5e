"""From a network's preferences to actions and their probabilities, in numpy."""

import bisect
import functools
import itertools

import numpy as np

from batch_rl.errors import UserError
from batch_rl.system.arrays import Array


def linear_epsilon(step: int, warmup_steps: int, decay_steps: int, final: float) -> float:
    """1 during the warm-up, then a straight line down to `final`."""
    left = (warmup_steps + decay_steps - step) / decay_steps if decay_steps else float(step < warmup_steps)
    return 1.0 if left >= 1 else final + (1 - final) * max(left, 0.0)


def epsilon_greedy(preferences: Array, epsilon: float) -> Array:
    """The best action, or with probability epsilon any action."""
    return _epsilon_table(preferences.shape[1], epsilon)[preferences.argmax(axis=1)]


@functools.lru_cache(maxsize=4)
def _epsilon_table(num_actions: int, epsilon: float) -> Array:
    """Row a holds the probabilities when a is the best action."""
    return epsilon / num_actions + (1 - epsilon) * np.eye(num_actions)


def checked(probabilities: Array, shape: tuple[int, ...]) -> Array:
    """What a user's exploration returned, if it is a distribution per row. It is about to be logged."""
    result = np.asarray(probabilities, np.float64)
    if result.shape != shape or not (result.min() >= 0 and np.abs(result.sum(axis=1) - 1).max() < 1e-4):
        raise UserError(f"Agent.exploration must return probabilities of shape {shape} whose rows sum to 1.")
    return result


def draw_actions(probabilities: Array, uniform: Array) -> tuple[list[int], list[float]]:
    """An action per row from a draw in [0, 1), and its probability. Lists beat numpy at this size."""
    actions, chances = [], []
    for row, draw in zip(probabilities.tolist(), uniform.tolist(), strict=True):
        cumulative = list(itertools.accumulate(row))
        actions.append(bisect.bisect_right(cumulative, draw * cumulative[-1]))
        chances.append(row[actions[-1]])
    return actions, chances
