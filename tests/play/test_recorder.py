"""Episodes whose frames the emulators compress, against those that one loop logs step by step."""

import numpy as np
import pytest

from batch_rl import atari_environment
from batch_rl.agents.compute import Compute
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.envs.emulator import Emulator
from batch_rl.envs.pool import Pool
from batch_rl.play.driver import Driver, Quota
from batch_rl.play.network_player import NetworkPlayer
from batch_rl.play.randomness import random_numbers
from batch_rl.play.recorder import Recorder
from batch_rl.storage.episode import EpisodeLog

COLUMNS = ("actions", "rewards", "raw_rewards", "stuck_frames", "lives", "blocks", "raw_return", "truncated")


def logged_plainly(episode):
    emulator = Emulator(episode.spec)
    log = EpisodeLog(episode.spec, emulator.reset(episode.noops, episode.start)[0])
    log.lives.append(emulator.lives())
    for action, stuck in zip(episode.actions, episode.stuck_frames, strict=True):
        frame, reward, ended, truncated = emulator.step(action, stuck)
        log.add_step(action, reward, frame, ended=ended, truncated=truncated, stuck_frames=stuck)
        log.lives.append(emulator.lives())
    return log


@pytest.mark.parametrize(
    ("size", "workers", "stack", "limit"), [(3, 2, 4, 330), (1, 0, 4, 45), (2, 0, 19, 14)]
)
def test_episodes_are_the_same_and_can_be_read_while_they_grow(size, workers, stack, limit):
    spec = atari_environment("Qbert", screen_size=21, stack_size=stack, max_episode_steps=limit, noop_max=9)
    recorder, seen = Recorder(spec), {}

    def player(observation, numbers):
        for i in set(range(size)) - observation.resting:
            episode, age = recorder.playing[i], observation.ages[i]
            np.testing.assert_array_equal(episode.rows(age, stack), observation.states[i])
            seen.setdefault(episode, []).append(observation.states[i].copy())
        return [int(6 * draw) for draw in numbers.uniform], list(numbers.uniform)

    with Pool(spec, size, workers, logs=True) as pool:
        driver, randomness = (
            Driver(pool, player, recorder),
            random_numbers(spec, size, np.random.default_rng(0)),
        )
        driver.reset(np.arange(size))
        for _ in range(2):  # Emulators rest at the end of the first play.
            list(driver.play(randomness, Quota(size, 1, episodes=size + 1).must_rest))
    assert len(recorder.finished) == 2 * size + 2
    for episode in recorder.finished:
        log = logged_plainly(episode)
        assert [getattr(episode, name) for name in COLUMNS] == [getattr(log, name) for name in COLUMNS]
        assert [int(6 * chance) for chance in episode.probabilities] == list(episode.actions)
        assert (episode.last_frame(), episode.compressed_rows) == (log.last_frame(), log.compressed_rows)
        np.testing.assert_array_equal(seen[episode], [log.rows(t, stack) for t in range(log.length)])


def test_a_player_that_keeps_frames_on_the_device_sees_the_same_states():
    spec = atari_environment("Qbert", screen_size=21, max_episode_steps=9, noop_max=30)
    policy = Policy(load_config(["configs/dqn.gin"]).agent, spec, Compute("accelerator"))
    # In place of the network: the states themselves.
    policy._trace_preferences = lambda weights, frames, *_: frames.reshape(len(frames), -1)
    policy.choose = lambda states, epsilon, uniform: shown.append(states)
    network, shown, expected = NetworkPlayer(policy, weights=(), epsilon=0), [], []

    def player(observation, numbers):
        if observation.tick % 13 != 7:  # As when epsilon is 1 for a tick.
            network(observation, numbers)
            expected.append(observation.states.reshape(3, -1).copy())
        return [3] * 3, [1.0] * 3

    driver = Driver(Pool(spec, 3, logs=True), player, Recorder(spec))
    randomness = random_numbers(spec, 3, np.random.default_rng(0))
    driver.reset(np.arange(3))
    for tick in range(40):
        driver.rest_only([1] if tick < 5 else [])
        driver.act(next(randomness))
        driver.receive()
    np.testing.assert_array_equal(shown, expected)
    assert len(np.unique(expected, axis=0)) > 9
