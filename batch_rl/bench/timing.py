"""Times the parts of a training loop and then the real loop."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
import psutil

from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy, Weights
from batch_rl.agents.settings import Agent
from batch_rl.bench._projection import project
from batch_rl.bench.figures import Figures, Rates
from batch_rl.config.settings import Config
from batch_rl.config.settle import with_values
from batch_rl.config.unread import refuse_unread
from batch_rl.console.progress import progress
from batch_rl.jobs.cost import random_play
from batch_rl.play.evaluation import Evaluation
from batch_rl.play.randomness import Stream, random_stream
from batch_rl.replay.source import BatchSource
from batch_rl.replay.uniform import UniformReplay
from batch_rl.runs.platform import describe_platform
from batch_rl.sampling.plan import Transitions
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.episode import EpisodeLog
from batch_rl.system.signals import StopFlag
from batch_rl.training.loop import Stopwatch, Trainer
from batch_rl.training.offline import OfflineTrainer
from batch_rl.training.run import build_trainer, environment_code, print_header

_WARM_UP_STEPS = 2_000

_ADVICE = {
    "emulating": "Raise Runner.num_envs (configs/dqn_fast.gin) and give the job more cores.",
    "acting": "Raise Runner.num_envs (configs/dqn_fast.gin), so that one call chooses many actions.",
    "sampling": "Give the job more cores, so that batches are gathered on other threads.",
    "waiting_for_data": "Set OfflineData.preload = 'decoded' if the data fits in memory, and give the job more cores.",
    "logging": "Raise Runner.num_envs, which spreads the work of each step over many emulators.",
}
_LEARNING_ADVICE = {
    "sparse": "Use more cores or a GPU. For several seeds, `batch-rl launch` makes the most of the cores.",
    "xla": "Use the sparse kernels: leave Runner.compute_path at 'auto', and install with a C++ compiler.",
    "accelerator": "The device is busy, as it should be. Only a faster one would help.",
}


class _TimeUp(Exception):
    pass


def _rate(work: Callable[[], object], seconds: float) -> float:
    """Returns how many times a second `work` runs. The first call is not timed, since it may compile."""
    work()
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds or not calls:
        work()
        calls += 1
    return calls / elapsed


class _LoopTimer:
    """A step callback that times a loop for `seconds` after its first `skip` steps, and then raises `_TimeUp`."""

    def __init__(self, seconds: float, skip: int, on_start: Callable[[], None] = lambda: None):
        self._seconds, self._skip, self._on_start = seconds, skip, on_start
        self._began: tuple[float, int] | None = None
        self.rate = 0.0

    def __call__(self, steps: int, _: object) -> None:
        now = time.perf_counter()
        if self._began is None and steps >= self._skip:
            self._began = now, steps
            self._on_start()
        elif self._began and now - self._began[0] >= self._seconds:
            self.rate = (steps - self._began[1]) / (now - self._began[0])
            raise _TimeUp


def _replay_of(agent: Agent, episodes: Sequence[EpisodeLog]) -> BatchSource:
    replay, tick = UniformReplay(dataclasses.replace(agent, replay_capacity=10**9), 1), 0
    for episode in episodes:
        replay.add(0, episode, tick)
        tick += episode.length
    return replay


def _network_rates(
    policy: Policy, planned: Config, source: BatchSource, seconds: float
) -> tuple[float, float, float]:
    """Returns the batches sampled, the updates made and the actions chosen per second."""
    agent, rng = planned.agent, np.random.default_rng(0)

    def sample() -> Transitions:
        return source.draw(rng, 1).gather.result()

    def update() -> None:
        learner.learn(next(batches), [agent.update_period])
        learner.wait()

    def act() -> None:
        policy.probabilities(learner.weights, states, 0.0)

    batches = itertools.cycle([sample() for _ in range(16)])
    stacks = sample().frames[:, : policy.spec.stack_size]
    states = np.resize(stacks, (planned.runner.num_envs, *stacks.shape[1:]))
    learner = Learner(agent, planned.optimizer, policy, 0)
    learner.initialise()
    return _rate(sample, seconds * 0.2), _rate(update, seconds * 0.6), _rate(act, seconds * 0.2) * len(states)


def _evaluation_rate(policy: Policy, weights: Weights, planned: Config, seconds: float) -> float:
    timer = _LoopTimer(seconds, 100)
    evaluation = dataclasses.replace(Evaluation.of_run(planned, policy.spec), steps=10**15)
    with contextlib.suppress(_TimeUp):
        evaluation.play(policy, weights, random_stream(0, Stream.EVALUATION), timer)
    return timer.rate


def bench(
    planned: Config,
    replay_dirs: Sequence[PathLike] | None,
    init_checkpoint_dir: PathLike | None,
    seconds: float,
    trust: bool,
) -> Figures:
    """Measures a config's speed for about `seconds`.

    It runs a copy of the config with a short warm-up, and with an iteration too long to end in that time.
    """
    warm_up = {"Agent.min_replay_history": _WARM_UP_STEPS, "Agent.epsilon_decay_period": 0}
    config = with_values(planned, {"Runner.training_steps": 10**8, **warm_up})
    with config.activated(), environment_code(replay_dirs, trust):
        trainer = build_trainer(config, replay_dirs, None, init_checkpoint_dir)
        refuse_unread(trainer.config)
        print_header(trainer, [])
        return _measure(trainer, planned, seconds)


def _measure(trainer: Trainer, planned: Config, seconds: float) -> Figures:
    agent, policy, spec = planned.agent, trainer.policy, trainer.policy.spec
    online = not isinstance(trainer, OfflineTrainer)
    rates, frame_bytes = Rates(), 0.0
    playable = spec.kind != "custom"
    if playable:
        progress(0.0, "timing the emulator")
        steps = 300 + agent.longest_horizon
        rates.emulator, frame_bytes, logs = random_play(spec, steps=steps, seconds=seconds * 0.08)
    if agent.network:
        progress(0.1, "timing sampling, updates and acting")
        source = trainer.replay if isinstance(trainer, OfflineTrainer) else _replay_of(agent, logs)
        rates.sampling, rates.update, rates.acting = _network_rates(policy, planned, source, seconds * 0.2)

    progress(0.4, "timing the real loop")
    watch = Stopwatch(trainer.parts)
    skip = _WARM_UP_STEPS + 200 if online else 100
    timer = _LoopTimer(seconds * 0.35, skip, lambda: watch.seconds.update(dict.fromkeys(watch.seconds, 0.0)))
    with contextlib.closing(trainer):
        trainer.start(None, StopFlag())
        with contextlib.suppress(_TimeUp):
            trainer.train(0, watch, timer)
        rates.end_to_end = timer.rate
        memory = sum(p.memory_info().rss for p in (psutil.Process(), *psutil.Process().children()))
        weights = trainer.weights()
    if playable and planned.runner.evaluation_steps:
        progress(0.85, "timing evaluation")
        rates.evaluation = _evaluation_rate(policy, weights, planned, seconds * 0.1)

    total = sum(watch.seconds.values())
    shares = {part: spent / total for part, spent in watch.seconds.items() if part != "evaluating"}
    limit = max(shares, key=lambda part: shares[part])
    # An accelerator computes in the background, so the host meets that time wherever it next waits.
    if (
        policy.compute.accelerator
        and rates.end_to_end > 0.7 * (rates.update or np.inf) * agent.steps_per_update
    ):
        limit = "learning"
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
    return Figures(
        game=spec.game,
        agent=agent.name,
        mode="online" if online else "offline",
        platform=dict(describe_platform(policy.compute, planned.code).facts()),
        rates=rates,
        shares=shares,
        limit=limit,
        advice=_ADVICE.get(limit) or _LEARNING_ADVICE[policy.compute.path],
        projection=project(
            planned, rates, shares, frame_bytes * online, weight_bytes, memory, policy.compute.path
        ),
    )
