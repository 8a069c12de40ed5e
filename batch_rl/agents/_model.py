"""Builds an agent's network, calls it, and checks what it returns."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from batch_rl.agents.interfaces import NetworkOutput
from batch_rl.agents.networks import logged_as, training_argument
from batch_rl.agents.settings import Agent
from batch_rl.errors import UserError
from batch_rl.storage.manifest import EnvironmentSpec, is_in_colour
from batch_rl.usercode.blame import blaming, defined_at, first_line, own_line

STREAMS = ("dropout", "noise")  # The names that a network can pass to `make_rng`.


class Model:
    """An agent's Flax network, built for one environment. It holds no weights.

    Attributes:
        weight_shapes: the network's variables, as shapes and dtypes.
        is_random: whether the network draws random numbers in training, as dropout and noisy layers do.
        notes: messages for the user about how the network is run.
    """

    def __init__(self, agent: Agent, spec: EnvironmentSpec):
        self._agent, self._spec = agent, spec
        with agent.part_bindings.applied():
            self._network = _build_network(agent, spec.num_actions)
        frames = jax.ShapeDtypeStruct((1, spec.stack_size, *spec.observation_shape), spec.observation_dtype)
        self._states = jax.eval_shape(self.states, frames)
        self.weight_shapes = jax.eval_shape(self.init, jax.random.PRNGKey(0))
        self.notes: list[str] = []
        if fixed := [name for name in self.weight_shapes if name != "params"]:
            self.notes.append(
                f"Only the network's params are trained. Its {', '.join(fixed)} keep their first values."
            )
        self.is_random = self._draws_numbers()

    def states(self, frames: Any) -> jax.Array:
        """Turns frames (B, stack_size, *frame), as the host keeps them, into states (B, *frame, stack_size).

        Colour frames become (B, height, width, 3 * stack_size).
        """
        states = jnp.moveaxis(frames, 1, -1)
        return jax.lax.collapse(states, 3) if is_in_colour(self._spec) else states

    def init(self, key: jax.Array) -> Any:
        states = jnp.zeros(self._states.shape, self._states.dtype)
        with self._calling():
            weights = self._network.init(key, states, **training_argument(self._network.__call__, False))
        if not all(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) for leaf in jax.tree.leaves(weights)):
            raise UserError("The network has a variable that is not a float. Make it a field of the module.")
        return weights

    def apply(self, weights: Any, states: jax.Array, key: Any, training: bool) -> NetworkOutput:
        """Runs the network on states (B, *frame, stack_size). `key` seeds its random streams."""
        keys = jax.random.split(key, len(STREAMS)) if self.is_random else ()
        return self._apply(weights, states, dict(zip(STREAMS, keys, strict=False)), training)

    def _apply(self, weights: Any, states: jax.Array, keys: dict[str, Any], training: bool) -> NetworkOutput:
        # With no gradient, the optimiser learns nothing from batch statistics and other collections.
        weights = {
            name: part if name == "params" else jax.lax.stop_gradient(part) for name, part in weights.items()
        }
        options = training_argument(self._network.__call__, training)
        with self._calling():
            output = self._network.apply(weights, states, rngs=keys, **options)
        output = output if isinstance(output, NetworkOutput) else NetworkOutput(q_values=output)
        shape = (len(states), self._spec.num_actions)
        if (found := getattr(output.preferences, "shape", None)) != shape:
            raise UserError(
                f"Agent.network{defined_at(self._agent.network)} must return an array of shape (batch, actions) = "
                f"{shape}, or a NetworkOutput with such q_values or scores. Its shape is {found}."
            )
        return output

    def _draws_numbers(self) -> bool:
        """Returns whether the network uses its random keys. Acting is quicker if no keys have to be passed."""

        def forward(keys: dict[str, jax.Array], weights: Any, states: jax.Array) -> jax.Array:
            return self._apply(weights, states, keys, training=True).preferences

        keys = dict.fromkeys(STREAMS, jax.ShapeDtypeStruct((2,), jnp.uint32))
        jaxpr = jax.make_jaxpr(forward)(keys, self.weight_shapes, self._states).jaxpr
        inputs = {id(var) for equation in jaxpr.eqns for var in equation.invars}
        return any(id(key) in inputs for key in jaxpr.invars[: len(STREAMS)])

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """The context in which the network runs. It explains the errors that are raised there."""
        with (
            blaming("The network"),
            logged_as(self._spec.observation_dtype),
            self._agent.part_bindings.applied(),
        ):
            try:
                yield
            except flax.errors.ModifyScopeVariableError as error:
                raise UserError(
                    "A network cannot update batch statistics as it runs. Use LayerNorm or GroupNorm in place of "
                    f"BatchNorm, or always give it use_running_average=True. {_flax_says(error)}"
                ) from error
            except flax.errors.InvalidRngError as error:
                raise UserError(
                    f"A network's random streams are {' and '.join(map(repr, STREAMS))}, and one that draws from them "
                    f"must do so in training too. {_flax_says(error)}"
                ) from error


def _build_network(agent: Agent, num_actions: int) -> Any:
    assert agent.network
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
        raise UserError(f"{rule} ({first_line(error)}).") from error
    if not isinstance(module, nn.Module):
        raise UserError(f"{rule}. It gave {type(module).__name__}.")


def _flax_says(error: Exception) -> str:
    place = f"At {line}, " if (line := own_line(error)) else ""
    return f"{place}Flax says: {str(error).partition(' (https')[0]}"
