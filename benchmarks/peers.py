"""The other side of each comparison. `common.Peer` runs one of these, and asks it for a rate when it is its turn."""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from common import EPISODE_STEPS, WARM_UP_STEPS

import batch_rl

SECONDS = 6.0

Rate = Callable[[str], float]


def timed(work: Callable[[], object], seconds: float = SECONDS) -> float:
    """Calls per second."""
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        work()
        calls += 1
    return calls / elapsed


def dopamine(game: str) -> Rate:
    """The stock JaxDQNAgent, stepped as its Runner steps it."""
    import batch_rl.interop.dopamine  # noqa: F401

    # isort: split
    import gin
    from dopamine.discrete_domains import atari_lib
    from dopamine.jax.agents.dqn import dqn_agent

    gin.parse_config(["ReplayBuffer.max_capacity = 1_000_000", "ReplayBuffer.batch_size = 32"])
    env = atari_lib.create_atari_environment(game)
    agent = dqn_agent.JaxDQNAgent(
        env.action_space.n, min_replay_history=WARM_UP_STEPS, epsilon_decay_period=1, seed=0
    )

    def play() -> Any:
        while True:
            action = agent.begin_episode(env.reset())
            for step in range(1, EPISODE_STEPS + 1):
                observation, reward, over, _ = env.step(action)
                yield
                if over or step == EPISODE_STEPS:
                    agent.end_episode(np.clip(reward, -1, 1), over)
                    break
                action = agent.step(np.clip(reward, -1, 1), observation)

    steps = play()

    def rate(what: str) -> float:
        nonlocal steps
        if agent.eval_mode != (what == "evaluate"):
            agent.eval_mode, steps = what == "evaluate", play()
        for _ in range(12):  # Compiles.
            next(steps)
        return timed(lambda: next(steps))

    for _ in range(WARM_UP_STEPS + 50):
        next(steps)
    return rate


def stable_baselines3(game: str) -> Rate:
    """Its DQN on our environment, with its own smaller network (1.69M parameters against 4.05M)."""
    from stable_baselines3 import DQN

    env = batch_rl.make_env(batch_rl.atari_environment(game, max_episode_steps=EPISODE_STEPS))
    model = DQN(
        "CnnPolicy", env, buffer_size=20_000, learning_starts=WARM_UP_STEPS, batch_size=32, train_freq=4,
        exploration_initial_eps=0.01, exploration_final_eps=0.01, target_update_interval=8_000, seed=0,
    )  # fmt: skip
    model.learn(WARM_UP_STEPS + 20)
    return lambda _: 100 * timed(lambda: model.learn(100, reset_num_timesteps=False))


def d3rlpy_cql(folder: str) -> Rate:
    import d3rlpy

    from batch_rl.interop.d3rlpy import to_episodes

    data = batch_rl.open_dataset(folder)
    episodes = to_episodes(data.subset(f"{min(100, 2e6 / data.num_steps):.3f}%"))
    picker = d3rlpy.dataset.FrameStackTransitionPicker(4)
    buffer = d3rlpy.dataset.create_infinite_replay_buffer(episodes, transition_picker=picker)
    cql = d3rlpy.algos.DiscreteCQLConfig(
        batch_size=32,
        learning_rate=5e-5,
        q_func_factory=d3rlpy.models.QRQFunctionFactory(n_quantiles=200),
        observation_scaler=d3rlpy.preprocessing.PixelObservationScaler(),
    ).create()
    cql.build_with_dataset(buffer)
    cql.update(buffer.sample_transition_batch(32))
    return lambda _: timed(lambda: cql.update(buffer.sample_transition_batch(32)))


def dopamine_buffers(folder: str) -> Rate:
    """Both of Dopamine's buffers, in memory: "jax" is today's, and "classic" the one that the 2019 tools use."""
    import batch_rl.interop.dopamine

    # isort: split
    from dopamine.jax.replay_memory import accumulator, elements, replay_buffer, samplers
    from dopamine.tf.replay_memory.circular_replay_buffer import OutOfGraphReplayBuffer

    data = batch_rl.open_dataset(folder).subset("shards:0")
    classic = OutOfGraphReplayBuffer((84, 84), 4, data.num_steps + 3 * data.num_episodes + 10, 32)
    classic.load(f"{folder}/replay_logs", 0)
    current = replay_buffer.ReplayBuffer(
        accumulator.TransitionAccumulator(4, 1, 0.99),
        samplers.UniformSamplingDistribution(0),
        batch_size=32,
        max_capacity=10**6,
    )
    for episode in itertools.takewhile(lambda _: current.add_count < 10_000, data.episodes):
        for t, row in enumerate(zip(episode.observations, episode.actions, episode.rewards, strict=False)):
            current.add(elements.TransitionElement(*row, t == len(episode) - 1, t == len(episode) - 1))
    return lambda what: timed(
        current.sample if what == "jax" else classic.sample_transition_batch, SECONDS / 2
    )


def our_reader(folder: str) -> Rate:
    batches = batch_rl.open_dataset(folder).batches(32, seed=0)
    for _ in range(
        4000
    ):  # Each shard's index loads on first use, and its final frames at its first episode end.
        next(batches)
    return lambda _: timed(lambda: next(batches), SECONDS / 2)


def bare_emulator(game: str) -> Rate:
    """ALE and the preprocessing, with random actions and nothing else."""
    from batch_rl.jobs.cost import random_play

    spec = batch_rl.atari_environment(game, max_episode_steps=EPISODE_STEPS)
    return lambda _: random_play(spec, seconds=SECONDS / 2).steps_per_second


if __name__ == "__main__":
    rate_of = globals()[sys.argv[1]](*sys.argv[2:])
    print("RATE 0", flush=True)
    for request in sys.stdin:
        print(f"RATE {rate_of(request.strip())}", flush=True)
