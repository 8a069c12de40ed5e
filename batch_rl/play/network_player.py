"""An agent's network and exploration, as a player for the driver."""

from collections.abc import Callable
from dataclasses import dataclass, field

from batch_rl.agents.exploration import draw_actions
from batch_rl.agents.policy import Memo, Policy, Weights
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

    def __call__(self, observation: Observation, numbers: RandomNumbers) -> Choice:
        return draw_actions(self.probabilities(observation.states, numbers), numbers.uniform)

    def probabilities(self, states: Array, numbers: RandomNumbers) -> Array:
        # JAX hashes the seed of the network's random streams, so reusing an episode's seed is harmless.
        how = self.threads, self.memo, numbers.seeds.item(0), self.training
        if not self.see_values:
            return self.policy.probabilities(self.weights, states, self.epsilon, *how)
        q_values = self.policy.preferences(self.weights, states, *how)
        self.see_values(q_values.max(axis=1))
        return self.policy.explore(q_values, self.epsilon)
