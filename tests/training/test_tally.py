"""Groups of emulators that run at their own pace count as if they all stepped together."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from batch_rl.training._tally import Played, Tally


def length_of(emulator, episode, seed):
    return int(np.random.default_rng([emulator, episode, seed]).integers(1, 9))


def in_lockstep(size, steps, episodes, seed):
    """The rule, on one thread. Returns (emulator, episode) in the order of their ends, and the steps played."""
    playing = {e: (0, length_of(e, 0, seed)) for e in range(size)}  # An episode, and the tick of its end.
    finished, played, started = [], 0, size
    for tick in itertools.takewhile(lambda _: playing, itertools.count(1)):
        played += len(playing)
        for emulator, (episode, end) in list(playing.items()):
            if end == tick:
                finished.append((emulator, episode))
                if played < steps or started < episodes:
                    playing[emulator] = episode + 1, tick + length_of(emulator, episode + 1, seed)
                    started += 1
                else:
                    del playing[emulator]
    return finished, played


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
    tally = Tally(groups, steps, episodes)

    def play(group):
        playing = {e: (0, length_of(e, 0, seed)) for e in groups[group]}
        for tick in itertools.takewhile(lambda _: playing, itertools.count(1)):
            if group == seed % 2:
                time.sleep(1e-4)
            ended = {
                e: Played(score=e, length=episode) for e, (episode, end) in playing.items() if end == tick
            }
            for e, old in ended.items():
                playing[e] = old.length + 1, tick + length_of(e, old.length + 1, seed)
            for e in tally.step(group, ended):
                del playing[e]

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(play, range(2)))
    found = [(episode.score, episode.length) for episode in tally.finished], tally.played
    assert found == in_lockstep(first + second, steps, episodes, seed)
