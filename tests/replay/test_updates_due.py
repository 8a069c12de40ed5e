import numpy as np
import pytest
from helpers import Stage

from batch_rl import custom_environment
from batch_rl.agents.settings import Agent
from batch_rl.replay.rollouts import Rollouts
from batch_rl.replay.uniform import UniformReplay
from batch_rl.storage.episode import EpisodeLog

SPEC = custom_environment("toy", (1,), 2)
FRAME = np.zeros(1, np.uint8)


def follow(replay, ticks):
    """Returns the updates that fell due in each tick."""
    episodes, due = [EpisodeLog(SPEC, FRAME, emulator=i) for i in range(replay.num_envs)], []
    stage = Stage(replay, episodes)
    for _ in range(ticks):
        due.append(list(replay.updates_due()))
        for episode in episodes:
            episode.add_step(0, 0.0, FRAME)
        stage.end_tick()
    return due


@pytest.mark.parametrize(
    ("num_envs", "by_tick"),
    [
        (1, [[], [], [], [], [], [], [], [8], [], [], [], [12]]),
        (3, [[], [], [8], [12], [], [16], [20], [24]]),
        (10, [[], [12, 16, 20], [24, 28], [32, 36, 40]]),  # At step 8 there is nothing to sample yet.
    ],
)
def test_an_update_falls_due_every_fourth_step_after_the_warm_up(num_envs, by_tick):
    replay = UniformReplay(Agent(min_replay_history=4, update_period=4), num_envs)
    due = follow(replay, len(by_tick))
    assert due == by_tick
    rounds = [steps for steps in due if steps]
    assert [replay.updates_after(steps) for steps in rounds[:-1]] == list(map(len, rounds[1:]))


def test_all_of_a_rollouts_updates_fall_due_in_the_tick_after_it():
    agent = Agent(replay_scheme="rollout", rollout_length=2, batch_size=4, min_replay_history=0)
    replay = Rollouts(agent, SPEC, 3, None)
    due = follow(replay, 5)
    assert due == [[], [], [6, 6, 6], [], [12, 12, 12]]
    assert replay.updates_after(due[2]) == 0
