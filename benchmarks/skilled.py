"""A scripted Breakout player, so that the real loop can be timed on skilled play without days of training."""

import functools
import gc

import gin
import numpy as np

from batch_rl.envs.atari import AtariEmulator

PADDLE_X, BALL_X, BALL_Y = 72, 99, 101  # In the console's RAM.
NOOP, FIRE, RIGHT, LEFT = range(4)


class Player:
    def __init__(self, emulator: AtariEmulator):
        self._ale, self._ball, self._paddle = emulator.ale, 0, 0

    def choose(self) -> int:
        paddle, ball, height = self._ale.getRAM()[[PADDLE_X, BALL_X, BALL_Y]].tolist()
        error = (2 * ball - self._ball) - (1.5 * paddle - 0.5 * self._paddle + 6)  # Both a little ahead.
        self._ball, self._paddle = ball, paddle
        if height == 0:
            return FIRE
        return RIGHT if error > 6 else LEFT if error < -6 else NOOP


@functools.cache
def _player() -> Player:
    return Player(next(found for found in gc.get_objects() if type(found) is AtariEmulator))


@gin.configurable
def follow_ball(preferences: np.ndarray, epsilon: float) -> np.ndarray:
    """An exploration that ignores the network, which is still run and trained."""
    return np.eye(4)[[_player().choose()]]
