"""Runs an agent's network and its exploration, to turn states into the probabilities of actions."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from batch_rl.agents._model import Model
from batch_rl.agents.compute import Compute
from batch_rl.agents.exploration import epsilon_greedy
from batch_rl.agents.settings import Agent
from batch_rl.errors import UserError
from batch_rl.kernels.torso import empty_memo, with_memo
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.usercode.blame import blaming

Weights = Any  # A Flax dictionary of variables. None for an agent without a network.
_MOST_MEMO_STATES = 32  # A memo takes half a megabyte per state, and pays only while it stays in the cache.
# Caches True and False on the device, to save a copy at every step.
_on_device = functools.cache(jax.device_put)


@dataclass
class Memo:
    """The activations that the CPU kernels keep from one call to the next. See `kernels.calls.act`.

    Each caller that plays keeps its own. A memo saves time, and never changes a result.
    """

    weights: Weights = None  # The weights with which `data` was computed.
    states: int = 0  # The number of states per call that `data` is sized for.
    data: jax.Array | None = None  # None if the network or the compute path cannot use a memo.


class Policy:
    """An agent's network and exploration.

    It holds no weights, so that training and evaluation can share it and its compiled code.
    """

    def __init__(self, agent: Agent, spec: EnvironmentSpec, compute: Compute):
        self.spec = spec
        self.compute = compute
        self._model = Model(agent, spec) if agent.network else None
        self._explore = agent.exploration
        # Whether the network draws random numbers in training.
        self.is_random = self._model is not None and self._model.is_random
        # Whether the exploration is the shipped epsilon-greedy. A user's may keep state or draw random numbers.
        self.explores_plainly = agent.exploration is epsilon_greedy
        self._preferences = compute.jit(self._trace_preferences, static_argnums=(2, 3))
        remembering = functools.partial(with_memo, self._trace_preferences)
        self._with_memo = compute.jit(remembering, static_argnums=(4, 5), donate_argnums=0)

    @property
    def model(self) -> Model:
        assert self._model, "This agent has no network."
        return self._model

    def weight_shapes(self) -> Weights:
        return self._model and self._model.weight_shapes

    def _trace_preferences(
        self, weights: Weights, frames: Any, threads: int | None, training: bool, key: Any
    ) -> jax.Array:
        with self.compute.tracing(threads):
            return self.model.apply(weights, self.model.states(frames), key, training).preferences

    def probabilities(
        self,
        weights: Weights,
        frames: Array,
        epsilon: float,
        threads: int | None = None,
        memo: Memo | None = None,
        seed: int = 0,
        training: bool = False,
    ) -> Array:
        """Returns each action's probability, (N, A), in the states `frames`, (N, stack_size, *frame).

        If the weights stay the same for several steps, pass the same `memo` at each of them. `seed` has up to 64
        bits, and seeds the network's random streams. `training` is True while an online run plays for its learner.
        """
        if weights is None or (epsilon == 1 and self.explores_plainly):
            return np.full((len(frames), self.spec.num_actions), 1 / self.spec.num_actions)
        return self.explore(self.preferences(weights, frames, threads, memo, seed, training), epsilon)

    def preferences(
        self,
        weights: Weights,
        frames: Array,
        threads: int | None = None,
        memo: Memo | None = None,
        seed: int = 0,
        training: bool = False,
    ) -> Array:
        """Runs the network, and returns the (N, A) numbers that the greedy action maximises."""
        key = np.array(divmod(seed, 2**32), np.uint32) if self.is_random else None
        settings = threads, training, key
        if memo and memo.states != len(frames):
            memo.weights, memo.states, memo.data = None, len(frames), None
            if self.compute.path == "sparse" and len(frames) <= _MOST_MEMO_STATES:
                memo.data = empty_memo(lambda w: self._trace_preferences(w, frames, *settings), weights)
        if memo and memo.data is not None:
            fresh, memo.weights = _on_device(weights is not memo.weights), weights
            preferences, memo.data = self._with_memo(memo.data, fresh, weights, frames, *settings)
            return np.asarray(preferences)
        return np.asarray(self._preferences(weights, frames, *settings))

    def explore(self, preferences: Array, epsilon: float) -> Array:
        """Applies the agent's exploration to `preferences` (N, A). Returns each action's probability, (N, A)."""
        if self.explores_plainly:
            return epsilon_greedy(preferences, epsilon)
        with blaming("Agent.exploration"):
            returned = self._explore(preferences, epsilon)
        rows, shape = np.asarray(returned, np.float64), preferences.shape
        if rows.shape != shape or not (rows.min() >= 0 and np.abs(rows.sum(axis=1) - 1).max() < 1e-4):
            raise UserError(f"Agent.exploration must return probabilities {shape} whose rows sum to 1.")
        return rows
