"""Calls a user's policy, and checks what it returns before that is logged."""

from collections.abc import Callable
from typing import Any

import numpy as np

from batch_rl.agents.exploration import draw_actions
from batch_rl.errors import UserError
from batch_rl.play._fingerprint import Fingerprint, fingerprint, unchanged
from batch_rl.play.driver import Choice, Observation
from batch_rl.play.randomness import RandomNumbers
from batch_rl.storage.manifest import EnvironmentSpec, differences
from batch_rl.system.arrays import Array

Function = Callable[[Array], Any]

_SUM_TOLERANCE = 0.01  # Wide enough for a softmax in half precision.


class PythonPlayer:
    """Wraps the function given to `batch_rl.collect`, and turns each form of its answer into the driver's `Choice`."""

    def __init__(self, function: Function, spec: EnvironmentSpec, channels_first: bool, fire_on_reset: bool):
        self._function, self._num_actions, self._channels_first = function, spec.num_actions, channels_first
        self.gives_probabilities: bool | None = None  # Its first answer decides.
        # The wrappers that `fire_on_reset` stands for also leave a game without FIRE alone.
        fires = fire_on_reset and "FIRE" in spec.action_names
        self._fire = spec.action_names.index("FIRE") if fires else None
        self._frame_skip = spec.frame_skip
        self._swallowed: Array | bool = False  # For each emulator: whether the game missed its last FIRE.
        self._fingerprint = fingerprint(function)

    def record(self) -> Fingerprint:
        """Returns what a later call can know this policy by."""
        self._fingerprint = unchanged(self._fingerprint, fingerprint(self._function))
        return {**self._fingerprint, "fire_on_reset": str(self._fire is not None)}

    def differences(self, recorded: Fingerprint) -> list[str]:
        """Returns a phrase for each way in which this policy is known to differ from a recorded one."""
        old, new = {"fire_on_reset": "False", **recorded}, self.record()
        common = sorted(old.keys() & new.keys())
        return differences(*({key: side[key] for key in common} for side in (old, new)))

    def __call__(self, observation: Observation, numbers: RandomNumbers) -> Choice:
        actions, probabilities = self._ask(observation.states, numbers.uniform)
        if self._fire is not None:
            fires = observation.is_first | observation.lost_life | self._swallowed
            for emulator in np.flatnonzero(fires).tolist():
                actions[emulator] = self._fire
                probabilities[emulator] = 1.0 if self.gives_probabilities else np.nan
            # A sticky action can hold for a whole step, and then the game never sees FIRE.
            self._swallowed = fires & (np.array(numbers.stuck) >= self._frame_skip)
        return actions, probabilities

    def _ask(self, stacks: Array, uniform: list[float]) -> Choice:
        """Gives the policy a copy of `stacks`, (N, stack_size, *frame), which it may keep or change."""
        size = len(stacks)
        states = stacks.copy() if self._channels_first else np.stack(list(stacks.swapaxes(0, 1)), axis=-1)
        answer = self._function(states)
        # A tuple of two numbers is two emulators' actions.
        is_pair = isinstance(answer, tuple) and len(answer) == 2 and _numbers(answer[0]).ndim > 0
        first, given = (_numbers(answer[0]), answer[1]) if is_pair else (_numbers(answer), None)
        draws_its_own = is_pair or first.ndim != 2 or first.dtype.kind != "f"
        gives_probabilities = given is not None or not draws_its_own
        if self.gives_probabilities not in (None, gives_probabilities):
            raise UserError("The policy must return probabilities at every step of a dataset, or at none.")
        self.gives_probabilities = gives_probabilities
        if not draws_its_own:
            return draw_actions(self._distributions(first, size), uniform)
        actions = self._actions(first, size)
        chances = np.full(size, np.nan) if given is None else self._chances(_numbers(given), actions)
        return actions.tolist(), chances.tolist()

    def _actions(self, actions: Array, size: int) -> Array:
        if actions.shape not in ((size,), (size, 1)) or actions.dtype.kind not in "iu":
            raise UserError(
                f"The policy must return an integer action for each of its {size} states, or probabilities of shape "
                f"{(size, self._num_actions)}. It returned {actions.dtype} of shape {actions.shape}."
            )
        if wrong := [action for action in actions.ravel().tolist() if not 0 <= action < self._num_actions]:
            raise UserError(
                f"The policy chose action {wrong[0]}, but this game's are 0 to {self._num_actions - 1}. "
                "They index its minimal action set, as listed in atari_environment(game).action_names."
            )
        return actions.ravel()

    def _distributions(self, rows: Array, size: int) -> Array:
        shape = (size, self._num_actions)
        if rows.shape != shape:
            raise UserError(f"The policy's probabilities must have shape {shape}, not {rows.shape}.")
        sums = rows.sum(axis=1, keepdims=True)
        if not (rows.min() >= 0 and np.abs(sums - 1).max() <= _SUM_TOLERANCE):
            raise UserError(
                "Each row of the policy's probabilities must be at least 0 and sum to 1. "
                "For Q-values or logits, return their argmax or their softmax."
            )
        return rows / sums

    def _chances(self, given: Array, actions: Array) -> Array:
        size = len(actions)
        if given.shape not in ((size,), (size, 1)):
            given = self._distributions(given, size)[np.arange(size), actions]
        chances = given.ravel()
        if not ((chances > 0) & (chances <= 1)).all():
            raise UserError(
                "The probability of each chosen action must be above 0 and at most 1. For log-probabilities, "
                "return their exponential."
            )
        return chances


def _numbers(answer: Any) -> Array:
    """Converts a policy's answer to numpy. Going through `tolist` also reads tensors on a GPU or with gradients."""
    try:
        values = np.asarray(answer.tolist() if hasattr(answer, "tolist") else answer)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.dtype.kind not in "iuf":
        raise UserError(
            f"The policy must return an array of numbers, or a pair of them, not {repr(answer)[:60]}."
        )
    return values
