"""Times the parts of a training loop and then the real loop, and projects a whole run from them."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import numpy as np
import psutil

from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy
from batch_rl.agents.settings import Agent
from batch_rl.bench.figures import Cost, Figures, Projection, Rates
from batch_rl.config.settings import Config
from batch_rl.config.settle import with_values
from batch_rl.config.unread import refuse_unread
from batch_rl.console.progress import progress
from batch_rl.jobs.cost import SKILLED_GROWTH, SKILLED_SLOWDOWN, disk_range, random_play
from batch_rl.jobs.resources import plan_slots
from batch_rl.replay.source import BatchSource
from batch_rl.replay.uniform import UniformReplay
from batch_rl.runs.platform import describe_platform
from batch_rl.sampling.plan import Transitions
from batch_rl.storage.episode import EpisodeLog
from batch_rl.system.signals import StopFlag
from batch_rl.training.run import build_trainer, print_header
from batch_rl.training.trainer import RunPaths, Trainer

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
    """Ends a loop that is being timed."""


def _loop_rate(
    loop: Callable[[Callable[[int, object], None]], object],
    seconds: float,
    skip: int,
    on_start: Callable[[], None] = lambda: None,
) -> float:
    """Returns the steps a second of an endless `loop`, which calls its argument with the steps that it has taken.

    The first `skip` steps are not timed, since they may compile.
    """
    began, before, rate = None, 0, 0.0

    def on_step(steps: int, _: object) -> None:
        nonlocal began, before, rate
        now = time.perf_counter()
        if began is None and steps >= skip:
            began, before = now, steps
            on_start()
        elif began is not None and now - began >= seconds:
            rate = (steps - before) / (now - began)
            raise _TimeUp

    with contextlib.suppress(_TimeUp):
        loop(on_step)
    return rate


def _rate(work: Callable[[], object], seconds: float) -> float:
    """Returns how many times a second `work` runs."""

    def loop(on_step: Callable[[int, object], None]) -> None:
        for calls in itertools.count(1):
            on_step(calls, work())

    return _loop_rate(loop, seconds, skip=1)


def _replay_of(agent: Agent, episodes: Sequence[EpisodeLog]) -> BatchSource:
    firsts = [0, *itertools.accumulate(episode.length for episode in episodes)]
    replay = UniformReplay(dataclasses.replace(agent, replay_capacity=10**9, offline_share=0.0), 1)
    replay.fill([zip(episodes, firsts, strict=False)], firsts[-1])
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
        policy.preferences(learner.weights, states)

    batches = itertools.cycle([sample() for _ in range(16)])
    stacks = sample().frames[:, : policy.spec.stack_size]
    states = np.resize(stacks, (planned.runner.num_envs, *stacks.shape[1:]))
    learner = Learner(agent, planned.optimizer, policy, 0)
    learner.check()
    learner.initialise()
    return _rate(sample, seconds * 0.2), _rate(update, seconds * 0.6), _rate(act, seconds * 0.2) * len(states)


@contextlib.contextmanager
def endless(planned: Config, paths: RunPaths) -> Iterator[Trainer]:
    """Builds the trainer of a copy of the config, with a short warm-up and an iteration too long to end."""
    warm_up = {"Agent.min_replay_history": _WARM_UP_STEPS, "Agent.epsilon_decay_period": 0}
    config = with_values(planned, {"Runner.training_steps": 10**8, **warm_up})
    with config.activated(), paths.environment_code():
        trainer = build_trainer(config, paths)
        refuse_unread(trainer.config)
        yield trainer


def warm_up_steps(config: Config) -> int:
    """Returns the steps after which an `endless` trainer has compiled what it usually calls."""
    if config.offline:
        return 100
    rollout = config.runner.num_envs * config.agent.rollout_length * config.agent.uses_rollouts
    return _WARM_UP_STEPS + max(200, 3 * config.runner.num_envs) + rollout


def bench(planned: Config, paths: RunPaths, seconds: float) -> Figures:
    """Measures a config's speed for about `seconds`."""
    with endless(planned, paths) as trainer:
        print_header(trainer, [])
        return _measure(trainer, planned, seconds)


def _measure(trainer: Trainer, planned: Config, seconds: float) -> Figures:
    agent, policy, spec = planned.agent, trainer.policy, trainer.policy.spec
    online, rates, frame_bytes = not planned.offline, Rates(), 0.0
    if spec.kind != "custom":
        progress(0.0, "timing the emulator")
        steps = 300 + agent.longest_horizon
        rates.emulator, frame_bytes, logs = random_play(spec, steps=steps, seconds=seconds * 0.08)
    if agent.network:
        progress(0.1, "timing sampling, updates and acting")
        source = _replay_of(agent, logs) if online else trainer.source
        rates.sampling, rates.update, rates.acting = _network_rates(policy, planned, source, seconds * 0.2)

    progress(0.4, "timing the real loop")
    with contextlib.closing(trainer):
        trainer.start(None, StopFlag())
        skip = warm_up_steps(planned)
        rates.end_to_end = _loop_rate(partial(trainer.train, 0), seconds * 0.35, skip, trainer.watch.restart)
        memory = sum(p.memory_info().rss for p in (psutil.Process(), *psutil.Process().children()))
        weights = trainer.weights()
    if planned.runner.evaluation_steps:
        progress(0.85, "timing evaluation")
        endless = dataclasses.replace(trainer.evaluation, steps=10**15)
        play = partial(endless.play, policy, weights, np.random.default_rng(0))
        rates.evaluation = _loop_rate(play, seconds * 0.1, skip=100)

    spent = trainer.watch.seconds
    shares = {part: spent[part] / sum(spent.values()) for part in spent if part != "evaluating"}
    limit = max(shares, key=lambda part: shares[part])
    # An accelerator computes in the background, so the host meets that time wherever it next waits.
    device_is_busy = rates.end_to_end > 0.7 * (rates.update or np.inf) * agent.steps_per_update
    if policy.compute.accelerator and device_is_busy:
        limit = "learning"
    return Figures(
        game=spec.game,
        agent=agent.name,
        mode="online" if online else "offline",
        platform=dict(describe_platform(policy.compute, planned.code).facts()),
        rates=rates,
        shares=shares,
        limit=limit,
        advice=_ADVICE.get(limit) or _LEARNING_ADVICE[policy.compute.path],
        projection=_project(planned, policy, rates, shares["learning"], frame_bytes if online else 0, memory),
    )


def _project(
    config: Config, policy: Policy, rates: Rates, learning: float, frame_bytes: float, memory: int
) -> Projection:
    """Projects the cost of one run and of five. `learning` is the share of the loop's time that updates took.

    Skilled play changes more of the screen, so its frames are larger and its sparse updates slower.
    """
    runner = config.runner
    steps = runner.num_iterations * runner.training_steps
    evaluating = runner.num_iterations * runner.evaluation_steps / (rates.evaluation or np.inf)
    slowdown = 1 + (SKILLED_SLOWDOWN - 1) * learning if policy.compute.path == "sparse" else 1
    seconds = steps / rates.end_to_end * np.array([1, slowdown]) + evaluating
    kept = runner.training_steps if config.agent.uses_rollouts else config.agent.replay_capacity
    ram = memory + min(steps, kept) * frame_bytes * np.array([1, SKILLED_GROWTH])
    weight_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(policy.weight_shapes()))
    disk = np.array(disk_range(config, frame_bytes, weight_bytes))
    at_once = plan_slots(5, runner.num_envs, None, gpu=policy.compute.accelerator).parallel
    return Projection(
        steps=steps,
        one_run=Cost(seconds.tolist(), ram.tolist(), disk.tolist()),
        # Five in a row. Launched together they share the same cores, and take no longer.
        five_seeds=Cost((5 * seconds).tolist(), (at_once * ram).tolist(), (5 * disk).tolist()),
    )
