"""A network that acts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from batch_rl.agents.compute import Compute
from batch_rl.agents.exploration import checked, epsilon_greedy
from batch_rl.agents.interfaces import NetworkOutput
from batch_rl.agents.settings import Agent
from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.errors import UserError
from batch_rl.kernels.memo import MOST_STATES, empty_memo, with_memo
from batch_rl.system.arrays import Array

Weights = Any  # A Flax dictionary of variables. None for an agent without a network.


def _build_network(agent: Agent, num_actions: int) -> Any:
    if agent.network is None:
        return None
    if agent.torso:
        _check_torso(agent.torso)
    options = {"torso": agent.torso} if agent.torso else {}
    try:
        return agent.network(num_actions=num_actions, **options)
    except TypeError as error:
        if options and "'torso'" in str(error):
            raise UserError(
                "Agent.torso is bound, but Agent.network has no field called torso. Give it one, or bind "
                "only one of the two."
            ) from error
        raise UserError(
            f"Agent.network must be a Flax module that takes num_actions, such as @DQNNetwork ({error})."
        ) from error


def _check_torso(torso: Callable[[], Any]) -> None:
    rule = "Agent.torso must be a Flax module whose fields all have defaults or gin bindings, such as @NatureTorso"
    try:
        module = torso()
    except TypeError as error:
        raise UserError(f"{rule} ({str(error).splitlines()[0]}).") from error
    if not isinstance(module, nn.Module):
        raise UserError(f"{rule}. It gave {type(module).__name__}.")


@contextlib.contextmanager
def _only_parameters() -> Iterator[None]:
    try:
        yield
    except (flax.errors.ModifyScopeVariableError, flax.errors.InvalidRngError) as error:
        raise UserError(
            "A network cannot update batch statistics or draw random numbers as it runs. Use LayerNorm or "
            f"GroupNorm in place of BatchNorm, and no dropout. Flax says: {str(error).partition(' (https')[0]}"
        ) from error


_on_device = functools.cache(jax.device_put)  # For True and False, which would be copied at every step.


@dataclass
class Memo:
    """What the CPU kernels keep of one player's last step. It saves time, and never changes a later result."""

    weights: Weights = None  # With which it was made.
    states: int = 0
    data: jax.Array | None = None


class Policy:
    """Holds no weights, so that training and evaluation share it and its compiled code."""

    def __init__(self, agent: Agent, spec: EnvironmentSpec, compute: Compute):
        self.spec = spec
        self.compute = compute
        self.network = _build_network(agent, spec.num_actions)
        self._explore = agent.exploration
        self._preferences = compute.jit(self._trace_preferences, static_argnums=2)
        self._with_memo = compute.jit(self._trace_with_memo, static_argnums=2, donate_argnums=3)

    @property
    def explores_plainly(self) -> bool:
        """False if the exploration is the user's, which may keep a state or draw random numbers."""
        return self._explore is epsilon_greedy

    def init(self, key: jax.Array) -> Weights:
        states = jnp.zeros(
            (1, *self.spec.observation_shape, self.spec.stack_size), self.spec.observation_dtype
        )
        with _only_parameters():
            weights = self.network.init(key, states)
        if not all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(weights)):
            raise UserError("The network has a variable that is not a float. Make it a field of the module.")
        return weights

    def weight_shapes(self) -> Weights:
        return self.network and jax.eval_shape(self.init, jax.random.PRNGKey(0))

    def apply(self, weights: Weights, frames: jax.Array | Array) -> NetworkOutput:
        """The network on (B, stack_size, *frame), the order in which the host keeps frames."""
        # With no gradient, the optimiser leaves batch statistics and other collections as they are.
        weights = {
            name: part if name == "params" else jax.lax.stop_gradient(part) for name, part in weights.items()
        }
        with _only_parameters():
            output = self.network.apply(weights, jnp.moveaxis(frames, 1, -1))
        output = output if isinstance(output, NetworkOutput) else NetworkOutput(q_values=output)
        shape = (len(frames), self.spec.num_actions)
        if (found := getattr(output.preferences, "shape", None)) != shape:
            raise UserError(
                f"Agent.network must return an array of shape (batch, actions) = {shape}, or a NetworkOutput "
                f"with such q_values or scores. Its shape is {found}."
            )
        return output

    def _trace_preferences(self, weights: Weights, frames: jax.Array, threads: int | None) -> jax.Array:
        with self.compute.tracing(threads):
            return self.apply(weights, frames).preferences

    def _trace_with_memo(
        self, weights: Weights, frames: jax.Array, threads: int | None, memo: jax.Array, fresh: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        with self.compute.tracing(threads):
            return with_memo(lambda weights: self.apply(weights, frames).preferences, weights, memo, fresh)

    def _fit(self, memo: Memo, weights: Weights, frames: Array) -> None:
        """Empties a memo, and makes it the size for this many states."""
        memo.weights, memo.states, memo.data = None, len(frames), None
        if self.compute.path == "sparse" and len(frames) <= MOST_STATES:
            with self.compute.tracing(None):
                memo.data = empty_memo(lambda weights: self.apply(weights, frames).preferences, weights)

    def probabilities(
        self,
        weights: Weights,
        frames: Array,
        epsilon: float,
        threads: int | None = None,
        memo: Memo | None = None,
    ) -> Array:
        """(N, A): the chance of each action in each of the states (N, stack_size, *frame).

        Pass the same `memo` at each step, if the weights stand still for several steps.
        """
        if weights is None or (epsilon == 1 and self.explores_plainly):
            return np.full((len(frames), self.spec.num_actions), 1 / self.spec.num_actions)
        return self.explore(self.preferences(weights, frames, threads, memo), epsilon)

    def preferences(
        self, weights: Weights, frames: Array, threads: int | None = None, memo: Memo | None = None
    ) -> Array:
        """(N, A): the first half of `probabilities`. The greedy action is the largest."""
        if memo and memo.states != len(frames):
            self._fit(memo, weights, frames)
        if memo and memo.data is not None:
            fresh, memo.weights = _on_device(weights is not memo.weights), weights
            preferences, memo.data = self._with_memo(weights, frames, threads, memo.data, fresh)
            return np.asarray(preferences)
        return np.asarray(self._preferences(weights, frames, threads))

    def explore(self, preferences: Array, epsilon: float) -> Array:
        """The second half."""
        probabilities = self._explore(preferences, epsilon)
        return probabilities if self.explores_plainly else checked(probabilities, preferences.shape)
