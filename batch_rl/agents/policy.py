"""Runs an agent's network and its exploration, to turn states into the probabilities of actions."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from batch_rl.agents._model import Model
from batch_rl.agents._pinned import Outbox, read, to_device, to_host
from batch_rl.agents.compute import Compute
from batch_rl.agents.exploration import draw_actions, draw_epsilon_greedy, epsilon_greedy
from batch_rl.agents.settings import Agent
from batch_rl.errors import UserError
from batch_rl.kernels.direct import DirectNetwork
from batch_rl.kernels.torso import empty_memo, reading_in_place, with_memo
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.usercode.blame import blaming

Weights = Any  # A Flax dictionary of variables. None for an agent without a network.
_MOST_MEMO_STATES = 32  # A memo takes half a megabyte per state, and pays only while it stays in the cache.
# Caches True and False on the device, to save a copy at every step.
_on_device = functools.cache(jax.device_put)


class Stacks:
    """The states of N emulators, as frames of which all but the newest may already be on the device.

    `Policy.preferences` leaves the newest there too, so that the next tick need send only its own.
    """

    def __init__(self, states: Array, tick: int, is_committed: bool):
        self.tick = tick
        self.frames: list[Any] = list(states.swapaxes(0, 1).copy())  # Oldest first, and each (N, *frame).
        # The older ones go where a call would have left them, so that it is compiled only once.
        self.frames[:-1] = jax.device_put(self.frames[:-1], jax.devices()[0] if is_committed else None)
        self._old_enough = jax.device_put(np.full(len(states), len(self.frames), np.int32))
        # (N,) int32: how many steps each episode has taken. Frames from before its first count as blank.
        self.ages: Array | jax.Array = self._old_enough

    def move_on(self, frames: Array, ages: Array | None) -> None:
        """Takes the next tick's frames. `ages` may be None if no state has a blank frame, which saves a copy."""
        self.frames, self.tick = [*self.frames[1:], frames], self.tick + 1
        self.ages = self._old_enough if ages is None else ages.copy()


@dataclass
class Memo:
    """The activations that the CPU kernels keep from one call to the next. See `kernels.calls.act`.

    Each caller that plays keeps its own. What a memo holds saves time, and never changes a result.
    """

    weights: Weights = None  # The weights with which `data` was computed.
    states: int = 0  # The number of states per call that `data` is sized for.
    data: jax.Array | None = None  # None if the network or the compute path cannot use a memo.
    direct: DirectNetwork | None = None  # If the network is that simple, this takes the place of both.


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
        self._outbox = Outbox(depth=1) if compute.pins_memory else None
        self._read = read if self._outbox else np.asarray
        self._preferences = compute.jit(self._trace_from_states, static_argnums=(2, 3))
        self._from_stacks = compute.jit(self._trace_from_stacks, static_argnums=(3, 4))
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
        states = self.model.states(frames)
        with self.compute.tracing(threads), reading_in_place((states, frames, 0)):
            return self.model.apply(weights, states, key, training).preferences

    def _trace_from_states(self, weights: Weights, frames: Any, *settings: Any) -> jax.Array:
        if not self._outbox:
            return self._trace_preferences(weights, frames, *settings)
        return to_host(self._trace_preferences(weights, to_device(frames), *settings))

    def _trace_from_stacks(
        self, weights: Weights, frames: list[jax.Array], ages: jax.Array, *settings: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the preferences, and the newest frames, which thereby stay on the device."""
        frames = [*frames[:-1], to_device(frames[-1])] if self._outbox else frames
        ages = ages.reshape(-1, *[1] * len(self.spec.observation_shape))
        shown = [
            jnp.where(ages >= back, frame, jnp.zeros_like(frame)) for back, frame in enumerate(frames[::-1])
        ]
        preferences = self._trace_preferences(weights, jnp.stack(shown[::-1], axis=1), *settings)
        return to_host(preferences) if self._outbox else preferences, frames[-1]

    def _sent(self, frames: Array) -> Any:
        """Returns frames as the argument of a call whose result is read before this thread sends any others."""
        return self._outbox.put(frames).array if self._outbox else frames

    def needs_network(self, weights: Weights, epsilon: float) -> bool:
        """Whether the probabilities depend on the network. If not, they are all equal."""
        return weights is not None and (epsilon < 1 or not self.explores_plainly)

    def preferences(
        self,
        weights: Weights,
        frames: Array | Stacks,
        threads: int | None = None,
        memo: Memo | None = None,
        seed: int = 0,
        training: bool = False,
    ) -> Array:
        """Runs the network on states (N, stack_size, *frame). Returns their preferences, (N, A).

        If the weights stay the same for several steps, pass the same `memo` at each of them. `seed` has up to 64
        bits, and seeds the network's random streams. `training` is True while an online run plays for its learner.
        """
        key = np.array(divmod(seed, 2**32), np.uint32) if self.is_random else None
        settings = threads, training, key
        if isinstance(frames, Stacks):
            sent = [*frames.frames[:-1], self._sent(frames.frames[-1])]
            preferences, frames.frames[-1] = self._from_stacks(weights, sent, frames.ages, *settings)
            return self._read(preferences)
        if memo and memo.states != len(frames):
            self._begin_memo(memo, weights, frames, *settings)
        if memo and memo.direct:
            return memo.direct(weights, frames)
        if memo and memo.data is not None:
            fresh, memo.weights = _on_device(weights is not memo.weights), weights
            preferences, memo.data = self._with_memo(memo.data, fresh, weights, frames, *settings)
            return np.asarray(preferences)
        return self._read(self._preferences(weights, self._sent(frames), *settings))

    def _begin_memo(
        self, memo: Memo, weights: Weights, frames: Array, threads: int | None, *more: Any
    ) -> None:
        def function(weights: Weights, frames: Any = frames) -> jax.Array:
            return self._trace_preferences(weights, frames, threads, *more)

        memo.weights, memo.states, memo.data, memo.direct = None, len(frames), None, None
        if self.compute.path == "sparse" and len(frames) <= _MOST_MEMO_STATES:
            memo.direct = DirectNetwork.of(function, weights, frames, self.compute.limited(threads))
            memo.data = None if memo.direct else empty_memo(function, weights)

    def choose(
        self, preferences: Array, epsilon: float, uniform: list[float]
    ) -> tuple[list[int], list[float]]:
        """Applies the agent's exploration to `preferences` (N, A), and draws from that, as `draw_actions` does."""
        if self.explores_plainly:
            return draw_epsilon_greedy(preferences, epsilon, uniform)
        with blaming("Agent.exploration"):
            returned = self._explore(preferences, epsilon)
        rows, shape = np.asarray(returned, np.float64), preferences.shape
        if rows.shape != shape or not (rows.min() >= 0 and np.abs(rows.sum(axis=1) - 1).max() < 1e-4):
            raise UserError(f"Agent.exploration must return probabilities {shape} whose rows sum to 1.")
        return draw_actions(rows, uniform)
