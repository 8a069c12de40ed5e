"""From a network's preferences to actions and their probabilities, in numpy."""

import numpy as np

from batch_rl.dataset._files import Array
from batch_rl.errors import UserError


def linear_epsilon(step: int, warmup_steps: int, decay_steps: int, final: float) -> float:
    """1 during the warm-up, then a straight line down to `final`."""
    left = (warmup_steps + decay_steps - step) / decay_steps if decay_steps else float(step < warmup_steps)
    return 1.0 if left >= 1 else final + (1 - final) * max(left, 0.0)


def epsilon_greedy(preferences: Array, epsilon: float) -> Array:
    """The best action, or with probability epsilon any action."""
    count, num_actions = preferences.shape
    probabilities = np.full((count, num_actions), epsilon / num_actions)
    probabilities[np.arange(count), preferences.argmax(axis=1)] += 1 - epsilon
    return probabilities


def checked(probabilities: Array, shape: tuple[int, ...]) -> Array:
    """What a user's exploration returned, if it is a distribution per row. It is about to be logged."""
    result = np.asarray(probabilities, np.float64)
    if result.shape != shape or not (result.min() >= 0 and np.abs(result.sum(axis=1) - 1).max() < 1e-4):
        raise UserError(f"Agent.exploration must return probabilities of shape {shape} whose rows sum to 1.")
    return result


def draw_actions(probabilities: Array, uniform: Array) -> tuple[Array, Array]:
    """An action per row from a draw in [0, 1), and its probability."""
    cumulative = probabilities.cumsum(axis=1)
    actions = (cumulative > uniform[:, None] * cumulative[:, -1:]).argmax(axis=1)
    return actions, probabilities[np.arange(len(actions)), actions]
