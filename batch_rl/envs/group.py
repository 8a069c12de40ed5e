"""Emulators that one process steps in turn, through an array that may be shared memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batch_rl.envs.emulator import Emulator
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array

IDLE, RESET = -1, -2  # Commands that take an action's place in a slot: do nothing, or begin an episode.


def slot_dtype(spec: EnvironmentSpec) -> np.dtype[Any]:
    """Returns the type of a slot, the record through which one emulator gets its command and gives its results."""
    frame = (spec.observation_dtype, spec.observation_shape)
    commands = [("action", "i8"), ("stuck", "i8"), ("seed", "i8")]
    results = [
        ("reward", "f8"),
        ("ended", "?"),
        ("truncated", "?"),
        ("lost_life", "?"),
        ("lives", "i8"),
        ("first_lives", "i8"),
        ("frame", *frame),
        ("first_frame", *frame),
    ]
    return np.dtype([*commands, *results], align=True)


class Group:
    def __init__(self, spec: EnvironmentSpec, slots: Array, numbers: Sequence[int]):
        self._emulators = {number: Emulator(spec) for number in numbers}
        self._slots = {name: slots[name] for name in slots.dtype.names or ()}

    def step(self, starts: dict[int, bytes]) -> dict[int, bytes]:
        """Carries out each slot's command, and resets an emulator as soon as its episode ends.

        `starts` holds the states that RESET commands restore. Returns each new episode's start state, by emulator.
        """
        slots = self._slots
        begun = {}
        for i, emulator in self._emulators.items():
            action = slots["action"].item(i)
            ended = False
            if action >= 0:
                lives = emulator.lives()
                result = emulator.step(action, slots["stuck"].item(i))
                slots["lives"][i] = left = emulator.lives()
                slots["lost_life"][i] = left < lives
                slots["frame"][i], slots["reward"][i], ended, slots["truncated"][i] = result
            slots["ended"][i] = ended
            if ended or action == RESET:
                slots["first_frame"][i], begun[i] = emulator.reset(slots["seed"].item(i), starts.get(i))
                slots["first_lives"][i] = emulator.lives()
        return begun
