"""What the driver shows a player and tells a listener, in a game that is small enough to work by hand."""

import itertools

import numpy as np
import pytest

from batch_rl import atari_environment
from batch_rl.envs import emulator
from batch_rl.envs.pool import Pool
from batch_rl.play.driver import Driver, Quota
from batch_rl.play.randomness import random_numbers
from batch_rl.play.recorder import Recorder
from batch_rl.play.scores import Tally
from batch_rl.system.signals import StopFlag

WAIT, SCORE, DIE = 0, 1, 2


class TwoLives:
    """A game of two lives, whose frame is 1 more than the steps taken. SCORE earns 5, and DIE costs 1 and a life."""

    def __init__(self, spec):
        self.ale, self._lives = self, 0

    def lives(self):
        return self._lives

    def reset(self, seed, start=None):
        self._lives, self._frame = 2, np.ones((1, 1), np.uint8)
        return self._frame, b"start"

    def step(self, action, stuck):
        self._lives, self._frame = self._lives - (action == DIE), self._frame + 1
        return self._frame, [0.0, 5.0, -1.0][action], not self._lives, False


@pytest.fixture
def spec(monkeypatch):
    monkeypatch.setattr(emulator, "AtariEmulator", TwoLives)
    return atari_environment("Pong", screen_size=1, stack_size=2, max_episode_steps=4)


class Script:
    """Plays each emulator's actions in turn, and then waits. Notes (is_first, reward, lives, state) for each."""

    def __init__(self, *actions):
        self._ticks = itertools.chain(zip(*actions, strict=True), itertools.repeat([WAIT] * len(actions)))
        self.seen = [[] for _ in actions]

    def __call__(self, observation, numbers):
        states = observation.states[:, :, 0, 0]
        columns = (observation.is_first, observation.rewards, observation.lives, states)
        for i, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            self.seen[i].append("rests" if i in observation.resting else row)
        return list(next(self._ticks)), [1.0] * len(states)


def start(spec, script, listener):
    size = len(script.seen)
    return Driver(Pool(spec, size, logs=True), script, listener), random_numbers(
        spec, size, np.random.default_rng(0)
    )


def step(driver, randomness, ticks):
    for _ in range(ticks):
        driver.act(next(randomness))
        driver.receive()


FIRST = (True, 0, 2, [0, 1])


def test_rewards_lives_and_is_first_across_lost_lives_game_overs_and_time_outs(spec):
    script, recorder = Script([SCORE, DIE, DIE, SCORE, WAIT], [DIE, WAIT, SCORE, SCORE, DIE]), Recorder(spec)
    driver, randomness = start(spec, script, recorder)
    driver.reset(np.zeros(2))
    step(driver, randomness, 6)
    assert script.seen[0] == [
        FIRST,
        (False, 5, 2, [1, 2]),  # The reward is not clipped.
        (False, -1, 1, [2, 3]),  # A lost life begins no episode.
        FIRST,  # The game is over, and its last reward is not the new episode's.
        (False, 5, 2, [1, 2]),
        (False, 0, 2, [2, 3]),
    ]
    assert script.seen[1] == [
        FIRST,
        (False, -1, 1, [1, 2]),
        (False, 0, 1, [2, 3]),
        (False, 5, 1, [3, 4]),
        FIRST,  # The time is up.
        (False, -1, 1, [1, 2]),
    ]
    logged = [(e.emulator, list(e.raw_rewards), list(e.lives), e.truncated) for e in recorder.finished]
    assert logged == [(0, [5, -1, -1], [2, 2, 1, 0], False), (1, [-1, 0, 5, 5], [2, 1, 1, 1, 1], True)]


def test_an_emulator_that_rested_wakes_at_its_first_step(spec):
    script, tally = Script([DIE, DIE, SCORE, SCORE], [SCORE] * 4), Tally()
    driver, randomness = start(spec, script, tally)
    driver.reset(np.zeros(2))
    assert list(driver.play(randomness, Quota(2, steps=1).must_rest)) == [2, 4, 5, 6]
    assert [(e.score, e.length) for e in tally.finished] == [(-2, 2), (20, 4)]
    next(driver.play(randomness, Quota(2, steps=1).must_rest))
    assert script.seen[0] == [FIRST, (False, -1, 1, [1, 2]), "rests", "rests", FIRST]
    assert script.seen[1][-2:] == [(False, 5, 2, [3, 4]), FIRST]


def test_a_resumed_player_sees_what_an_unbroken_one_would(spec):
    before = Script([WAIT, SCORE, DIE], [DIE, DIE, SCORE], [WAIT, DIE, DIE])
    driver, randomness = start(spec, before, recorder := Recorder(spec))
    driver.reset(np.zeros(3))
    step(driver, randomness, 3)
    after = Script([WAIT], [WAIT], [WAIT])
    resumed, _ = start(spec, after, restored := Recorder(spec))
    restored.restore(resumed, recorder.arrays(), StopFlag())
    assert resumed.observation.lost_life[:2].tolist() == [True, False]
    for each in (driver, resumed):
        step(each, randomness, 2)
    assert after.seen == [seen[3:] for seen in before.seen]
    assert [seen[0] for seen in after.seen] == [(False, -1, 1, [3, 4]), (False, 5, 2, [1, 2]), FIRST]
    assert [(list(e.actions), e.truncated) for e in restored.finished] == [([WAIT, SCORE, DIE, WAIT], True)]


@pytest.mark.parametrize(
    ("steps", "episodes", "resting"),
    [
        (1, 0, [[0], [1, 2]]),
        (7, 0, [[], [0, 1, 2]]),
        (6, 4, [[], [0, 1, 2]]),
        (0, 6, [[], [2]]),
        (16, 0, [[], []]),
    ],
)
def test_episodes_begin_until_both_the_steps_and_the_episodes_are_reached(steps, episodes, resting):
    """Of three emulators, the first ends an episode at tick 2, and all that still play end one at tick 5."""
    quota = Quota(3, steps, episodes)
    first = quota.must_rest(2, [0])
    assert [first, quota.must_rest(5, [i for i in range(3) if i not in first])] == resting
