"""From screens to frames: against OpenCV, against the plain version, and against what version 0.1.2 made."""

import hashlib
import json
import platform

import cv2
import numpy as np
import pytest
from helpers import FIXTURES, slow
from hypothesis import given, settings
from hypothesis import strategies as st

from batch_rl import atari_environment
from batch_rl.envs.emulator import Emulator
from batch_rl.envs.games import GAMES
from batch_rl.frames.resize import by_area, resize
from batch_rl.frames.screens import NativeScreens, PlainScreens

# `play` with version 0.1.2 on x86, whose frames were OpenCV's. Never regenerate it.
RELEASED = json.loads((FIXTURES / "frames_0.1.2.json").read_text())


def play(game, size, steps=300):
    """Hashes the frames of a fixed series of actions, with a reset after each episode or 200 steps."""
    spec = atari_environment(game, screen_size=size, max_episode_steps=200)
    emulator, digest, ended = Emulator(spec), hashlib.sha256(), True
    for step in range(steps):
        if ended:
            digest.update(emulator.reset(0)[0].tobytes())
        frame, _, ended, _ = emulator.step(step // 3 * 7919 % 101 % spec.num_actions, step % 7 // 5)
        digest.update(frame.tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("game", [game if game == "Riverraid" else slow(game) for game in GAMES])
def test_frames_are_those_of_the_first_release(game):
    assert play(game, 84) == RELEASED[f"{game} 84"]


@pytest.mark.parametrize("size", [10, 64, 160, 224])
def test_other_sizes_are_those_of_the_first_release_with_or_without_a_compiler(size, each_build):
    assert play("Breakout", size) == RELEASED[f"Breakout {size}"]


def test_resizing_by_hand():
    # Three pixels become two: 2/3 of an outer one and 1/3 of the middle one.
    assert resize(np.uint8([[30, 60, 240]]), (1, 2)).tolist() == [[40, 180]]
    assert resize(np.uint8([[0, 1, 3, 3], [0, 1, 4, 4]]), (1, 2)).tolist() == [[1, 4]]  # Halves round up.
    assert resize(np.uint8([[0, 1, 1, 2]]), (1, 2)).tolist() == [[0, 2]]  # But here to the even number.


@pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenCV rounds differently on other CPUs.")
@pytest.mark.parametrize("height", [210, 214, 230, 250])
def test_resizing_is_opencvs_at_every_size(height):
    image = np.random.default_rng(height).integers(256, size=(height, 160), dtype=np.uint8)
    for shape in [*((size, size) for size in range(1, 261)), (height // 2, 80), (height, 160)]:
        expected = cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA)
        assert np.array_equal(resize(image, shape), expected), shape


class Display:
    def __init__(self, shape, rng):
        self.colours, self.palette = np.zeros(shape, np.uint8), rng.integers(256, size=256, dtype=np.uint8)

    def getScreenDims(self):
        return self.colours.shape

    def getScreen(self, out):
        out[:] = self.colours

    def getScreenGrayscale(self, out):
        out[:] = self.palette[self.colours]


@settings(max_examples=60)
@given(height=st.integers(150, 250), size=st.integers(1, 150), seed=st.integers(0, 999))
def test_native_screens_keep_up_with_any_changes(library, height, size, seed):
    rng, shape = np.random.default_rng(seed), (size, size)
    display = Display((height, 160), rng)
    if not by_area(display.getScreenDims(), shape):
        return
    sides = PlainScreens(display, shape), NativeScreens(display, shape, library)
    for step in range(20):
        rows = rng.integers(height, size=rng.choice([0, 1, 3, 300]))
        left, right = sorted(rng.integers(161, size=2)) if step % 4 else (0, 160)
        colours = rng.integers(1 + 13 * step, size=(len(rows), right - left))  # New ones keep coming.
        display.colours[rows, left:right] = colours
        method, which = rng.choice(["take", "take", "take", "blank"]), int(rng.integers(2))
        for screens in sides:
            getattr(screens, method)(which)
        if rng.random() < 0.7:
            assert np.array_equal(*(screens.frame() for screens in sides))
