"""An agent's network and exploration, as a player for the driver."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from batch_rl.agents.exploration import draw_actions
from batch_rl.agents.policy import Memo, Policy, Stacks, Weights
from batch_rl.play.driver import Choice, Observation
from batch_rl.play.randomness import RandomNumbers
from batch_rl.system.arrays import Array


@dataclass
class NetworkPlayer:
    """Its owner may change `weights` and `epsilon` between ticks. Without weights it plays at random."""

    policy: Policy
    weights: Weights = None
    epsilon: float = 1.0
    threads: int | None = None  # For the CPU kernels. None means all cores.
    memo: Memo | None = field(default_factory=Memo)
    training: bool = False  # Whether it plays for its own learner.
    see_values: Callable[[Array], None] | None = None  # Is given the largest Q-value of each state, (N,).
    _stacks: Stacks | None = None  # On the accelerator path, the last states.

    def __call__(self, observation: Observation, numbers: RandomNumbers) -> Choice:
        if not (self.see_values or self.policy.needs_network(self.weights, self.epsilon)):
            actions = self.policy.spec.num_actions
            return draw_actions(np.full((len(numbers.uniform), actions), 1 / actions), numbers.uniform)
        # One emulator's whole state costs less to send than a call that takes its frames apart.
        keeps_frames = len(numbers.uniform) > 1 and self.policy.compute.accelerator
        states = self._moved_on(observation) if keeps_frames else observation.states
        return self.choose(states, numbers.uniform, numbers.seeds[0])

    def choose(self, states: Array | Stacks, uniform: list[float], seed: int) -> Choice:
        # JAX hashes the seed of the network's random streams, so reusing an episode's seed is harmless.
        preferences = self.policy.preferences(
            self.weights, states, self.threads, self.memo, seed, self.training
        )
        if self.see_values:
            self.see_values(preferences.max(axis=1))
        return self.policy.choose(preferences, self.epsilon, uniform)

    def _moved_on(self, observation: Observation) -> Stacks:
        if self._stacks is None or observation.tick != self._stacks.tick + 1:
            self._stacks = Stacks(observation.states, observation.tick, self.policy.compute.pins_memory)
        else:
            has_blanks = observation.youngest < self.policy.spec.stack_size - 1
            self._stacks.move_on(observation.frames, observation.ages if has_blanks else None)
        return self._stacks
