import numpy as np
import pytest
from helpers import Stage

from batch_rl import custom_environment
from batch_rl.agents.settings import Agent
from batch_rl.replay.rollouts import Rollouts
from batch_rl.storage.episode import EpisodeLog

SPEC = custom_environment("toy", (2,), 1000, observation_dtype=np.int16, stack_size=3)


def play(source, ticks, endings):
    """Emulator e's frame at tick t is [e + 1, t + 1]. In each six ticks, rewards run 1 to 6 and values 0 to 50."""
    stage = Stage(
        source, [EpisodeLog(SPEC, np.int16([e + 1, 1]), emulator=e) for e in range(source.num_envs)]
    )
    for tick in range(ticks):
        begun, ending = [], [endings.get((e, tick), "") for e in range(source.num_envs)]
        for e, episode in enumerate(stage.playing):
            ended, frame = "over" in ending[e] or "limit" in ending[e], np.int16([e + 1, tick + 2])
            episode.add_step(100 * e + tick, tick % 6 + 1, frame, ended=ended, truncated="limit" in ending[e])
            begun += [EpisodeLog(SPEC, frame, emulator=e)] if ended else []
        stage.end_tick(begun, [e for e, text in enumerate(ending) if "life" in text])
        source.see_values(np.full(source.num_envs, 10.0 * (tick % 6 + 1)))


def drawn(source, batches):
    draw = source.draw(np.random.default_rng(0), batches)
    batch = draw.gather.result()
    return batch._replace(frames=draw.lookup()(batch.frames))


@pytest.mark.parametrize("first", [0, 12])
@pytest.mark.parametrize(("bootstrap", "before_the_limit"), [(False, [11.5, 4]), (True, [12.5, 8])])
def test_returns_worked_by_hand(first, bootstrap, before_the_limit):
    """G(t) = r + (V(t + 1) + G(t + 1)) / 4, but r + V / 2 where the trace stops, and r alone where V is 0."""
    asked = []

    def value_of(states):
        asked.append(states.tolist())
        return np.float32([8])

    agent = Agent(gamma=0.5, q_lambda=0.5, rollout_length=6, batch_size=6, bootstrap_on_timeout=bootstrap)
    source = Rollouts(agent, SPEC, 3, value_of)
    endings = {(0, 1): "over", (0, 3): "limit", (1, 4): "life", (2, 5): "life and limit"}
    play(source, first + 6, {(e, first + tick): ending for (e, tick), ending in endings.items()})
    batch = drawn(source, 3)
    assert batch.reward[np.argsort(batch.action)].reshape(3, 6).tolist() == [
        [4, 2, *before_the_limit, 26.5, 36],
        [6.14453125, 10.578125, 14.3125, 15.25, 5, 36],
        [6.19921875, 10.796875, 15.1875, 18.75, 19, 6],
    ]
    assert not batch.discount.any()
    final_state = [[[1, first + 3], [1, first + 4], [1, first + 5]]]
    assert asked[:1] == [final_state] * bootstrap


@pytest.mark.parametrize("ticks", [4, 20])
def test_each_epoch_has_each_step_once_with_its_own_state(ticks):
    source = Rollouts(Agent(rollout_length=4, batch_size=4), SPEC, 3, None)
    # Emulator 0 plays one long episode, emulator 1 an episode per step, and emulator 2 one of five steps.
    ends = [(1, tick) for tick in range(ticks)] + [(2, tick) for tick in range(4, ticks, 5)]
    play(source, ticks, dict.fromkeys(ends, "over"))
    batch = drawn(source, 6)
    first, second = batch.action.reshape(2, 12).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == [100 * e + t for e in range(3) for t in range(ticks - 4, ticks)]
    for state, action in zip(batch.frames.tolist(), batch.action.tolist(), strict=True):
        e, tick = divmod(action, 100)
        began = [0, tick, tick - tick % 5][e]
        assert state == [[e + 1, t + 1] if t >= began else [0, 0] for t in range(tick - 2, tick + 1)]
