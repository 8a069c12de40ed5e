"""Computes a batch's mean loss: runs the networks, calls the agent's loss, and checks its result."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from batch_rl.agents._model import Model
from batch_rl.agents.interfaces import LossInputs, NetworkOutput, select
from batch_rl.agents.losses import td_error
from batch_rl.agents.settings import Agent
from batch_rl.errors import UserError
from batch_rl.kernels import torso
from batch_rl.sampling.plan import Transitions
from batch_rl.usercode.blame import blaming, defined_at, own_line

# Folded into an update's key for our own draws, so that they differ from any that a loss splits off it.
_OUR_KEYS = 2**31 - 1
_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float)


class Objective:
    """The mean loss of one batch, as a function of the online weights.

    It traces every forward pass that a loss might read. XLA drops the passes whose results are not used.
    """

    def __init__(
        self,
        agent: Agent,
        model: Model,
        weights: tuple[Any, Any],
        batch: Transitions,
        importance: Any,
        key: jax.Array,
    ):
        """`weights` is the pair (online, target). With rollouts the target is None, and the online weights stand in.

        `importance` is (B,) and weighs each example's loss, or is None for equal weights.
        """
        self._agent, self._model, self._key = agent, model, key
        self._batch, self._importance = batch, importance
        online, target = weights
        self._target = online if target is None else target
        keys = jax.random.split(jax.random.fold_in(key, _OUR_KEYS), 5)
        self._state_key, next_key, self._more_keys = keys[:3]
        stack = model.stack_size
        self._state = self._augmented(batch.frames[:, :stack], keys[3])
        self._at_state = model.apply(self._target, self._state, self._state_key, True)
        if agent.uses_rollouts:  # A rollout's batches already hold their returns, so need no next state.
            self._next_state = self._at_next = None
        else:
            self._next_state = self._augmented(batch.frames[:, -stack:], keys[4])
            self._at_next = [model.apply(w, self._next_state, next_key, True) for w in (target, online)]

    def __call__(self, weights: Any) -> tuple[jax.Array, tuple[jax.Array, dict[str, jax.Array]]]:
        """Returns the mean loss, each example's loss, and the means of the metrics."""
        inputs = self._inputs(weights)
        losses, logged = self._call_loss(inputs)
        means = {name: jnp.mean(values) for name, values in _with_standard_metrics(inputs, logged).items()}
        weighted = losses if self._importance is None else losses * self._importance
        return jnp.mean(weighted), (losses, means)

    def _augmented(self, frames: Any, key: jax.Array) -> jax.Array:
        states = self._model.states(frames)
        if not (augment := self._agent.augment):
            return states
        try:
            with blaming("Agent.augment"), self._agent.part_bindings.applied():
                result = augment(states, key)
        except TypeError:
            result = None
        if (found := getattr(result, "shape", None)) != states.shape:
            raise UserError(
                f"Agent.augment{defined_at(augment)} must take states and a key, and return states of the same "
                f"shape, {states.shape}, not {found}."
            )
        assert result is not None
        return result

    def _inputs(self, weights: Any) -> LossInputs:
        agent, model, batch = self._agent, self._model, self._batch
        online = model.apply(weights, self._state, self._state_key, True)
        if agent.uses_rollouts and online.scores is not None:
            raise UserError("Rollouts need a network that acts on its q_values, and this one gives scores.")
        next_target, next_online = self._at_next or [jax.lax.stop_gradient(online)] * 2
        keys = (jax.random.fold_in(self._more_keys, call) for call in itertools.count())

        def apply(states: jax.Array) -> NetworkOutput:
            return model.apply(weights, states, next(keys), True)

        def apply_target(states: jax.Array) -> NetworkOutput:
            with torso.intercept():  # The fused step must see only the online network's calls.
                return model.apply(self._target, states, next(keys), True)

        stops = batch.terminal if agent.bootstrap_on_timeout else batch.terminal | batch.truncated
        return LossInputs(
            online=online,
            next_target=next_target,
            next_online=next_online,
            next_chooser=next_online if agent.double_q else next_target,
            action=jnp.asarray(batch.action),
            reward=jnp.asarray(batch.reward),
            discount=jnp.where(stops, 0.0, batch.discount),
            key=self._key,
            state=self._state,
            next_state=self._next_state,
            target=self._at_state,
            # `Partial` makes these functions pytrees, so a loss under `jax.jit` or `jax.vmap` can take all the
            # inputs.
            apply=Partial(apply),
            apply_target=Partial(apply_target),
        )

    def _call_loss(self, inputs: LossInputs) -> tuple[jax.Array, Mapping[str, jax.Array]]:
        assert self._agent.loss
        loss = f"Agent.loss{defined_at(self._agent.loss)}"
        with blaming("Agent.loss"), self._agent.part_bindings.applied():
            try:
                result = self._agent.loss(inputs)
            except (AttributeError, TypeError, IndexError) as error:
                if "None" in str(error).partition("\n")[0]:
                    raise _lacking_output(inputs, error) from error
                if own_line(error):
                    raise
                raise UserError(
                    f"{loss} must take a LossInputs from a network that suits it, and have a default or a binding "
                    f"for each other argument ({str(error).splitlines()[0]})."
                ) from error
        losses, logged = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if (found := getattr(losses, "shape", type(losses).__name__)) != inputs.action.shape:
            hint = " Leave out the mean over the batch, which the learner takes." if found == () else ""
            raise UserError(
                f"{loss} must return a loss per example, {inputs.action.shape}, not {found}.{hint}"
            )
        if not isinstance(logged, Mapping) or not all(
            isinstance(name, str) and isinstance(value, _NUMBERS) for name, value in logged.items()
        ):
            raise UserError(f"The second result of {loss} must be a dict from names to arrays.")
        return losses, logged


def _lacking_output(inputs: LossInputs, error: Exception) -> UserError:
    filled = [name for name, value in inputs.online._asdict().items() if value is not None]
    place = f", at {line}" if (line := own_line(error)) else ""
    hint = " With rollouts there is no next_state either." if inputs.next_state is None else ""
    return UserError(
        f"Agent.loss reads an output that Agent.network does not give ({str(error).splitlines()[0]}){place}. The "
        f"network gives only {', '.join(filled)}: bind a network and a loss that belong together.{hint}"
    )


def _with_standard_metrics(inputs: LossInputs, logged: Mapping[str, jax.Array]) -> Mapping[str, jax.Array]:
    """Adds the metrics that every agent reports to those of the loss, where the network has the outputs for them."""
    if (q_values := inputs.online.q_values) is not None:
        value = select(q_values, inputs.action)
        advantage = value - q_values.mean(axis=1)
        logged = {
            "td_error": jnp.abs(td_error(inputs)),
            "mean_value": value,
            "advantage": advantage,
            **logged,
        }
    if (features := inputs.online.features) is not None:
        logged = {**logged, "dead_units": (features == 0).all(axis=0)}
    return logged
