"""One interface over Atari and Gymnasium, with the time limit and the draw of sticky actions."""

import numpy as np

from batch_rl.envs.atari import AtariEmulator, check_rom
from batch_rl.envs.gym import GymEmulator
from batch_rl.errors import UserError, require
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.machine import library_versions


def check_playable(spec: EnvironmentSpec) -> None:
    """Raises unless this machine can build exactly the environment that `spec` describes."""
    if spec.kind == "atari":
        check_rom(spec)
    elif spec.kind == "gym":
        require("gymnasium", "gym")
    else:
        raise UserError(
            f"batch_rl cannot play '{spec.game}', a custom environment. To train on its data, "
            "set Runner.evaluation_steps=0."
        )


def can_restore(spec: EnvironmentSpec, ale_version: str | None) -> bool:
    """Whether start states that this version of ale-py saved can be used. ALE accepts a foreign one silently."""
    return spec.kind != "atari" or ale_version == library_versions()["ale-py"]


def stuck_frames(spec: EnvironmentSpec, uniform: Array) -> Array:
    """Returns how many frames of each step repeat the last executed action, given a draw in [0, 1) per step.

    Each frame sticks with probability p. Once a frame does not, the chosen action has become the last executed one,
    and later draws change nothing. So only the leading run counts, and it reaches k frames with probability p^k.
    """
    chance = spec.sticky_probability if spec.kind == "atari" else 0.0  # Gymnasium draws its own.
    return (uniform[..., None] < chance ** np.arange(1, spec.frame_skip + 1)).sum(axis=-1)


class Emulator:
    """One Atari game or Gymnasium environment, with the time limit of its spec."""

    def __init__(self, spec: EnvironmentSpec):
        check_playable(spec)
        self.game = AtariEmulator(spec) if spec.kind == "atari" else GymEmulator(spec)
        self._limit = spec.max_episode_steps
        self.steps = 0  # In this episode.

    def reset(self, seed: int, start: bytes | None = None) -> tuple[Array, bytes]:
        """Begins a new episode, or replays the one that began at `start`. Returns its first frame and start state."""
        self.steps = 0
        return self.game.reset(seed, start)

    def step(self, action: int, stuck: int) -> tuple[Array, float, bool, bool]:
        """Returns the frame, the raw reward, whether the episode ended, and whether a limit ended it."""
        frame, reward, over, cut_off = self.game.step(action, stuck)
        self.steps += 1
        truncated = not over and (cut_off or self.steps == self._limit)
        return frame, reward, over or truncated, truncated

    def lives(self) -> int:
        """Returns the number of lives left, which is 0 in a game that has none."""
        return self.game.ale.lives() if isinstance(self.game, AtariEmulator) else 0
