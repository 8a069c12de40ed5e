"""Evaluates a policy, on emulators and a random stream that are separate from those of training."""

import copy
import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.settings import Config
from batch_rl.envs.options import with_noops
from batch_rl.envs.pool import Pool, count_workers
from batch_rl.play.driver import Choice, Driver, Observation, Quota
from batch_rl.play.network_player import NetworkPlayer
from batch_rl.play.randomness import RandomNumbers, random_numbers, reset_seeds
from batch_rl.play.scores import Tally
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.machine import usable_cores

_REPORT_SECONDS = 0.05
SAME_TRAJECTORY = (
    "All evaluation episodes were the same trajectory, so they are one sample and not many. "
    "Vary them with sticky actions, no-op starts or a larger epsilon."
)


class Scores(NamedTuple):
    returns: list[float]
    lengths: list[int]
    all_alike: bool  # Whether there were several episodes, and all were the same trajectory.


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Begins episodes until it has played `steps` steps and begun `episodes` episodes, and counts them all."""

    spec: EnvironmentSpec
    epsilon: float
    num_envs: int
    steps: int = 0
    episodes: int = 1
    num_workers: int | None = None

    @classmethod
    def of_run(cls, config: Config, spec: EnvironmentSpec) -> Self:
        """Returns the evaluation that follows each iteration of a run."""
        runner = config.runner
        return cls(
            spec=with_noops(spec, runner.eval_noop_max or None),
            epsilon=config.agent.epsilon_eval,
            num_envs=runner.num_eval_envs,
            steps=runner.evaluation_steps,
            num_workers=runner.num_workers,
        )

    @property
    def _size(self) -> int:
        return self.num_envs if self.steps else min(self.num_envs, self.episodes)

    def workers(self, accelerator: bool) -> int:
        """Returns how many processes step its emulators."""
        return count_workers(self.num_workers, self.spec, self._size, accelerator)

    def play(
        self, policy: Policy, weights: Weights, rng: np.random.Generator, on_step: Callable[[int, int], None]
    ) -> Scores:
        """Plays the evaluation with these weights, and returns each episode's return and length.

        `on_step` is called now and then with the numbers of steps and episodes played. It may raise to stop the play.
        """
        size, workers = self._size, self.workers(policy.compute.accelerator)
        # Each half has a thread, so that the network acts for one while the other's emulators run.
        # A user's environment or exploration stays on the calling thread.
        groups = 2 if size > 1 and self.spec.kind == "atari" and policy.explores_plainly else 1
        threads = max(1, usable_cores() // groups)
        seeds, tallies, steps = reset_seeds(rng.random(size)), [Tally() for _ in range(groups)], [0] * groups
        quota = SharedQuota(Quota(size, self.steps, self.episodes), groups)
        abandoned = threading.Event()

        def report() -> None:
            on_step(sum(steps), sum(len(tally.finished) for tally in tallies))

        def play_group(group: int) -> None:
            # Each group draws every emulator's numbers, and uses its own.
            own = slice(math.ceil(size * group / groups), math.ceil(size * (group + 1) / groups))
            randomness = random_numbers(self.spec, size, copy.deepcopy(rng), own)
            own_workers = math.ceil((workers - group) / groups)
            player = _ThriftyPlayer(policy, weights, self.epsilon, threads)
            try:
                with Pool(self.spec, len(seeds[own]), own_workers) as pool:
                    driver = Driver(pool, player, tallies[group])
                    driver.reset(seeds[own])
                    for played in driver.play(randomness, functools.partial(quota.must_rest, group)):
                        steps[group] = played
                        if groups == 1:
                            report()
                        elif abandoned.is_set():
                            break
            finally:
                quota.move_on(group, math.inf)

        if groups == 1:
            play_group(0)
        else:
            with ThreadPoolExecutor(groups) as executor:
                try:
                    running = {executor.submit(play_group, group) for group in range(groups)}
                    while running:
                        done, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
                        for future in done:
                            future.result()
                        report()
                finally:
                    abandoned.set()
        episodes = sorted((e for tally in tallies for e in tally.finished), key=lambda e: e.last_tick)
        all_alike = len(episodes) > 1 and len({episode.trace for episode in episodes}) == 1
        return Scores([e.score for e in episodes], [e.length for e in episodes], all_alike)


class SharedQuota:
    """A quota for groups of emulators that run at their own pace, on threads.

    When an episode ends, its group waits for the others to get as far. So the result is that of all the emulators
    stepping together, and never depends on timing.
    """

    def __init__(self, quota: Quota, groups: int):
        self._quota = quota
        self._next_ticks = [1.0] * groups  # The tick that each group is playing.
        self._changed = threading.Condition()

    def must_rest(self, group: int, ticks: int, ended: list[int]) -> list[int]:
        resting = []
        if ended:
            with self._changed:
                self._changed.wait_for(lambda: self._next_ticks.index(min(self._next_ticks)) == group)
                resting = self._quota.must_rest(ticks, ended)
        self.move_on(group, ticks + 1)
        return resting

    def move_on(self, group: int, tick: float) -> None:
        """A group that stops playing must move on to infinity, so that no other waits for it."""
        with self._changed:
            self._next_ticks[group] = tick
            self._changed.notify_all()


class _ThriftyPlayer(NetworkPlayer):
    """Leaves the resting emulators out of the network's batch, so that the last long episodes run cheaply."""

    def __call__(self, observation: Observation, numbers: RandomNumbers) -> Choice:
        if not (observation.resting and self.policy.needs_network(self.weights, self.epsilon)):
            return super().__call__(observation, numbers)
        size = len(numbers.uniform)
        playing = [i for i in range(size) if i not in observation.resting]
        # The batch shrinks in powers of two, so that few shapes compile.
        batch = np.resize(playing, min(size, 1 << (len(playing) - 1).bit_length())).tolist()
        chosen = self.choose(observation.states[batch], [numbers.uniform[i] for i in batch], numbers.seeds[0])
        actions, probabilities = [0] * size, [0.0] * size
        for i, action, probability in zip(playing, *chosen, strict=False):
            actions[i], probabilities[i] = action, probability
        return actions, probabilities
