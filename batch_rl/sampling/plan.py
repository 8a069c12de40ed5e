"""The plan: what a transition and a sequence are. Every batch is worked out here, online and offline.

A plan is a whole batch with frame numbers in place of its frames.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batch_rl.storage.episode import GOES_ON, STEP, TERMINAL, TRUNCATED
from batch_rl.system.arrays import Array

# Given how many steps after its first to look, for each of B transitions or for all, it returns the numbers of that
# step's frames as (B, stack_size + 1): those of its state, and the one that its action led to.
FrameNumbers = Callable[[Array | int], Array]


class Transitions(NamedTuple):
    """Transitions in their compact form, as they travel to the device."""

    # (B, W, *frame), or (B, W) if it holds only the frames' numbers. The state is the first stack_size frames and
    # the next state the last stack_size. W is stack_size + 1 for one-step transitions, and else 2 * stack_size.
    frames: Array
    action: Array  # (B,) int32
    reward: Array  # (B,) float32: the discounted sum over the transition's steps.
    discount: Array  # (B,) float32: gamma ** steps, whether or not the episode ended.
    terminal: Array  # (B,) bool: the game is over in the next state.
    truncated: Array  # (B,) bool: the episode was cut off in the next state.


class Sequences(NamedTuple):
    """The plan of B windows of L consecutive steps. All but `frames` are (B, L), and zero where `mask` is False."""

    frames: Array  # (B, W): the frame numbers. The state of a window's step k begins in column k.
    action: Array
    reward: Array
    timestep: Array
    mask: Array


def consecutive(first: Array, stack: int) -> FrameNumbers:
    """Numbers the frames of each of B transitions consecutively, from `first` on.

    An episode begins with `stack - 1` blank frames. So within it, the first frame of step t's state is number t.
    """
    return lambda later: (first + later)[:, None] + np.arange(stack + 1)


def plan_transitions(steps: Array, numbers: FrameNumbers, horizon: int, gamma: float) -> Transitions:
    """Plans transitions of `horizon` steps, or fewer where a step has an ending.

    Args:
        steps: (B, K) of STEP: each transition's first step and those after it. K is `horizon`, or less if every row
            has an ending by then. Whatever follows an ending is ignored.
        numbers: the numbers by which the frame store knows the frames.
        horizon: the n of the n-step returns.
        gamma: the discount factor.
    """
    if horizon == 1:
        frames = numbers(0)
        reward, ending = steps["reward"][:, 0].copy(), steps["ending"][:, 0]
        discount = np.full(len(steps), gamma, np.float32)
    else:
        counts, powers = _counts(steps), discounts(gamma, steps.shape[1])
        frames = np.concatenate([numbers(0)[:, :-1], numbers(counts - 1)[:, 1:]], axis=1)
        last = np.arange(len(steps)), counts - 1
        # A cumulative sum adds in order, so it rounds alike everywhere. Adding 0 turns -0 into 0.
        reward = ((steps["reward"] * powers[:-1]).cumsum(axis=1)[last] + 0.0).astype(np.float32)
        ending, discount = steps["ending"][last], powers[counts].astype(np.float32)
    action = steps["action"][:, 0].copy()
    return Transitions(frames, action, reward, discount, ending == TERMINAL, ending == TRUNCATED)


def discounts(gamma: float, most: int) -> Array:
    """Returns gamma to the powers of 0 to `most`. Numpy's own powers round differently on some CPUs."""
    return np.array([gamma**k for k in range(most + 1)], np.float64)


def plan_sequences(steps: Array, first: Array, most: Array, stack: int, length: int) -> Sequences:
    """Plans windows of `length` steps. Window i is padded after an ending, or after `most[i]` steps.

    `steps` is as in `plan_transitions`. `first` has each window's first step. Frames are numbered within episodes.
    """
    counts = np.minimum(_counts(steps), most)[:, None]
    mask = np.arange(length) < counts
    padded = np.zeros(mask.shape, STEP)
    padded[mask] = steps[mask[:, : steps.shape[1]]]
    timestep = (first[:, None] + np.arange(length)) * mask
    # A window that is shorter than the longest repeats its last frame.
    frames = first[:, None] + np.minimum(np.arange(counts.max() + stack - 1), counts + stack - 2)
    action, reward = padded["action"].copy(), padded["reward"].copy()
    return Sequences(frames, action, reward, timestep.astype(np.int32), mask)


def _counts(steps: Array) -> Array:
    """Returns how many steps each row has, up to and including its first ending."""
    ends = steps["ending"] != GOES_ON
    ends[:, -1] = True
    return ends.argmax(axis=1) + 1
