"""Times the parts of a training loop and then the real loop."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import psutil

from batch_rl.agents._learner import Learner
from batch_rl.agents._policy import Policy, Weights
from batch_rl.baselines._trainer import OnlineTrainer
from batch_rl.dataset._gather import Gather, Pick, Transitions
from batch_rl.experiment._acting import Stream, random_stream
from batch_rl.experiment._evaluation import Evaluation
from batch_rl.experiment._machine import describe_platform
from batch_rl.experiment._metrics import Stopwatch
from batch_rl.experiment._program import StopFlag
from batch_rl.experiment._settings import Config
from batch_rl.fixed_replay._trainer import OfflineTrainer
from batch_rl.jobs._cost import random_play
from batch_rl.tools._projection import project

Trainer = OnlineTrainer | OfflineTrainer
Figures = dict[str, Any]

WARM_UP_STEPS = 2_000

_ADVICE = {
    "emulating": "Raise Runner.num_envs (configs/dqn_fast.gin) and give the job more cores.",
    "acting": "Raise Runner.num_envs (configs/dqn_fast.gin), so that one call chooses many actions.",
    "sampling": "Give the job more cores, so that batches are gathered on other threads.",
    "waiting_for_data": "Set OfflineData.preload = True if the disk is slow, and give the job more cores.",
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
    """Calls per second, after one call that may compile."""
    work()
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds or not calls:
        work()
        calls += 1
    return calls / elapsed


class _Window:
    """A loop's step callback: measures its rate once `skip` steps have passed, and then ends it."""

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


def _network_rates(
    trainer: Trainer, planned: Config, draw: Callable[[], Sequence[Pick]], seconds: float
) -> dict[str, float]:
    agent, policy = planned.agent, trainer.policy

    def sample() -> Transitions:
        return Gather(draw(), agent.update_horizon, agent.gamma).result()

    def update() -> None:
        learner.learn(next(batches), [agent.update_period])
        learner.wait()

    def act() -> None:
        policy.probabilities(learner.state.online, states, 0.0)

    batches = itertools.cycle([sample() for _ in range(16)])
    stacks = sample().frames[:, : policy.spec.stack_size]
    states = np.resize(stacks, (planned.runner.num_envs, *stacks.shape[1:]))
    learner = Learner(agent, planned.optimizer, policy, 0)
    learner.initialise()
    return {
        "sampling": _rate(sample, seconds * 0.2),
        "update": _rate(update, seconds * 0.6),
        "acting": _rate(act, seconds * 0.2) * len(states),
    }


def _evaluation_rate(policy: Policy, weights: Weights, planned: Config, seconds: float) -> float:
    window = _Window(seconds, 100)
    evaluation = Evaluation(
        spec=policy.spec,
        epsilon=planned.agent.epsilon_eval,
        num_envs=planned.runner.num_eval_envs,
        steps=10**15,
        num_workers=planned.runner.num_workers,
    )
    with contextlib.suppress(_TimeUp):
        evaluation.play(policy, weights, random_stream(0, Stream.EVALUATION), window)
    return window.rate


def measure(
    trainer: Trainer, planned: Config, seconds: float, on_part: Callable[[float, str], None]
) -> Figures:
    """`trainer` has the planned config, but with a short warm-up and an iteration that does not end."""
    agent, policy, spec = planned.agent, trainer.policy, trainer.policy.spec
    rng = np.random.default_rng(0)
    rates: dict[str, float] = {}
    frame_bytes = 0.0
    playable = spec.kind != "custom"
    if playable:
        on_part(0.0, "the emulator")
        rates["emulator"], frame_bytes, logs = random_play(spec, seconds=seconds * 0.08)

    def draw() -> list[Pick]:
        if isinstance(trainer, OfflineTrainer):
            return list(trainer.data._draw(rng, agent.batch_size))
        return [steps[i] for i in rng.integers(len(steps), size=agent.batch_size)]

    steps = [(log, t) for log in logs for t in range(log.length)] if playable else []
    if agent.network:
        on_part(0.1, "sampling, updates and acting")
        rates.update(_network_rates(trainer, planned, draw, seconds * 0.2))

    on_part(0.4, "the real loop")
    watch = Stopwatch(trainer.parts)
    skip = WARM_UP_STEPS + 200 if isinstance(trainer, OnlineTrainer) else 100
    window = _Window(seconds * 0.35, skip, lambda: watch.seconds.update(dict.fromkeys(watch.seconds, 0.0)))
    with contextlib.closing(trainer):
        trainer.start(None, StopFlag())
        with contextlib.suppress(_TimeUp):
            trainer.train(0, watch, window)
        rates["end_to_end"] = window.rate
        memory = sum(p.memory_info().rss for p in (psutil.Process(), *psutil.Process().children()))
        weights = trainer.weights()
    if playable and planned.runner.evaluation_steps:
        on_part(0.85, "evaluation")
        rates["evaluation"] = _evaluation_rate(policy, weights, planned, seconds * 0.1)

    total = sum(watch.seconds.values())
    shares = {part: spent / total for part, spent in watch.seconds.items() if part != "evaluating"}
    limit = max(shares, key=lambda part: shares[part])
    # An accelerator computes in the background, so the host meets that time wherever it next waits.
    if (
        policy.compute.accelerator
        and rates["end_to_end"] > 0.7 * rates.get("update", np.inf) * agent.update_period
    ):
        limit = "learning"
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
    online = isinstance(trainer, OnlineTrainer)
    return {
        "game": spec.game,
        "agent": agent.name,
        "mode": "online" if online else "offline",
        "platform": describe_platform(policy.compute.path),
        "rates": rates,
        "shares": shares,
        "limit": limit,
        "advice": _ADVICE.get(limit) or _LEARNING_ADVICE[policy.compute.path],
        "projection": project(
            planned, rates, shares, frame_bytes * online, weight_bytes, memory, policy.compute.path
        ),
    }
