import pytest

from batch_rl.agents.settings import Agent
from batch_rl.training._clock import Clock


@pytest.mark.parametrize(
    ("num_envs", "by_tick"),
    [
        (1, [[], [], [], [], [], [], [], [8], [], [], [], [12]]),
        (3, [[], [], [8], [12], [], [16], [20], [24]]),
        (10, [[8], [12, 16, 20], [24, 28]]),
    ],
)
def test_an_update_falls_due_every_fourth_step_after_the_warm_up(num_envs, by_tick):
    clock = Clock(Agent(min_replay_history=4, update_period=4), num_envs)
    due = [clock.updates_due(tick) for tick in range(len(by_tick))]
    assert list(map(list, due)) == by_tick
    rounds = [steps for steps in due if steps]
    assert [clock.updates_after(steps) for steps in rounds[:-1]] == rounds[1:]


def test_epsilon_counts_the_steps_of_all_emulators():
    clock = Clock(Agent(min_replay_history=20, epsilon_decay_period=40, epsilon_train=0.2), 10)
    epsilons = []
    for clock.tick in range(8):
        epsilons.append(clock.epsilon)
    assert epsilons == pytest.approx([1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
