"""Groups of emulators that run at their own pace count as if they all stepped together."""

import dataclasses
import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batch_rl import atari_environment
from batch_rl.agents.compute import choose_compute
from batch_rl.agents.exploration import epsilon_greedy
from batch_rl.agents.policy import Policy
from batch_rl.agents.settings import Agent
from batch_rl.config.load import load_config
from batch_rl.envs.emulator import Emulator
from batch_rl.envs.gym import gym_environment
from batch_rl.envs.pool import Pool
from batch_rl.play.driver import Quota
from batch_rl.play.evaluation import Evaluation, SharedQuota


def length_of(emulator, episode, seed):
    return int(np.random.default_rng([emulator, episode, seed]).integers(1, 9))


def in_lockstep(size, steps, episodes, seed):
    """The rule, on one thread. Returns the tick, emulator and episode of each end, in order."""
    playing = {e: (0, length_of(e, 0, seed)) for e in range(size)}  # An episode, and the tick of its end.
    finished, played, started = [], 0, size
    for tick in itertools.takewhile(lambda _: playing, itertools.count(1)):
        played += len(playing)
        for emulator, (episode, end) in list(playing.items()):
            if end == tick:
                finished.append((tick, emulator, episode))
                if played < steps or started < episodes:
                    playing[emulator] = episode + 1, tick + length_of(emulator, episode + 1, seed)
                    started += 1
                else:
                    del playing[emulator]
    return finished


@settings(max_examples=40)
@given(
    first=st.integers(1, 3),
    second=st.integers(1, 3),
    steps=st.integers(0, 80),
    episodes=st.integers(1, 12),
    seed=st.integers(0, 99),
)
def test_the_count_is_that_of_lockstep_however_the_threads_run(first, second, steps, episodes, seed):
    groups = [range(first), range(first, first + second)]
    quota, finished = SharedQuota(Quota(first + second, steps, episodes), 2), []

    def play(group):
        playing = {e: (0, length_of(e, 0, seed)) for e in groups[group]}
        for tick in itertools.takewhile(lambda _: playing, itertools.count(1)):
            if group == seed % 2:
                time.sleep(1e-4)
            ended = {e: episode for e, (episode, end) in playing.items() if end == tick}
            for e, episode in ended.items():
                finished.append((tick, e, episode))
                playing[e] = episode + 1, tick + length_of(e, episode + 1, seed)
            for e in quota.must_rest(group, tick, list(ended)):
                del playing[e]
        quota.move_on(group, math.inf)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(play, range(2)))
    assert sorted(finished) == in_lockstep(first + second, steps, episodes, seed)


def evaluate(spec, **changes):
    agent = dataclasses.replace(load_config(["configs/dqn.gin"], []).agent, **changes)
    policy, rng = Policy(agent, spec, choose_compute("auto")), np.random.default_rng(0)
    weights = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, "f4") / 20, policy.weight_shapes())
    evaluation = Evaluation(spec=spec, epsilon=0.5, num_envs=3, steps=700, num_workers=0)
    return evaluation.play(policy, weights, rng, lambda *_: None)


def test_halves_score_as_one_group_does_and_users_code_stays_on_the_calling_thread(monkeypatch):
    spec, step, threads = atari_environment("Breakout", screen_size=24), Emulator.step, set()
    monkeypatch.setattr(Emulator, "step", lambda *given: threads.add(threading.get_ident()) or step(*given))
    whole = evaluate(spec, exploration=lambda values, epsilon: epsilon_greedy(values, epsilon))
    evaluate(gym_environment("CartPole-v1", 1, 100))
    assert threads == {threading.get_ident()}
    assert evaluate(spec) == whole and len(set(whole.lengths)) > 1
    assert len(threads) == 3


@pytest.mark.parametrize("failing", ["the caller", "one half"])
def test_an_error_ends_both_halves_of_an_endless_evaluation(failing, monkeypatch):
    spec = atari_environment("Breakout", screen_size=8, max_episode_steps=3)
    policy, send = Policy(Agent(), spec, choose_compute("auto")), Pool.send

    def fail_if(condition):
        if condition:
            raise InterruptedError

    def send_or_fail(pool, *arguments):
        fail_if(failing == "one half" and pool.size == 1)  # The other half would wait for this one's ticks.
        send(pool, *arguments)

    monkeypatch.setattr(Pool, "send", send_or_fail)
    evaluation = Evaluation(spec=spec, epsilon=1, num_envs=3, steps=10**15, num_workers=0)
    with pytest.raises(InterruptedError):
        evaluation.play(policy, None, np.random.default_rng(0), lambda _, episodes: fail_if(episodes > 2))
