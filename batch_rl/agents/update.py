"""One update, as pure functions for `jax.jit`: a half that reads the weights, and a half that changes them.

The plain step is `jax.grad` and optax, and runs on any device. On the sparse path, the kernels take their fused step
instead, wherever that gives the same result. Its second half is `kernels.descent`.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from batch_rl.agents._pinned import to_device
from batch_rl.agents.interfaces import Augmentation, Loss, LossInputs, NetworkOutput, select
from batch_rl.agents.losses import td_error
from batch_rl.agents.policy import Policy, Weights
from batch_rl.agents.settings import Agent
from batch_rl.errors import UserError
from batch_rl.kernels import fused, torso
from batch_rl.sampling.packed import unpack
from batch_rl.sampling.plan import Transitions
from batch_rl.usercode.blame import blaming, defined_at, first_line, own_line

# Folded into an update's key for our own draws, so that they differ from any that a loss splits off it.
_OUR_KEYS = 2**31 - 1
_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float)
# A call with at most this many updates is unrolled. XLA optimises less inside a loop: on its CPU back end, an
# update there is four times slower.
_MOST_UNROLLED = 4

# A function from the ids of frames to those frames. It is a pytree, so it can be passed to a jitted function.
Lookup = Callable[[Any], Any]


class LearnerState(NamedTuple):
    online: Weights
    target: Weights  # None with rollouts.
    optimizer: Any
    key: jax.Array  # Constant. Each update's key is this one, folded with `updates`.
    updates: jax.Array  # The number of updates so far.


class Prepared(NamedTuple):
    """An update that has been worked out, and not yet applied."""

    gradient: Any  # A tree like the weights, or a `fused.PartialGradient`.
    metrics: jax.Array  # Ordered as `Update.metric_names`, and stacked so that they take one transfer.
    losses: jax.Array  # (B,)


class Update:
    def __init__(self, agent: Agent, policy: Policy, optimizer: Any):
        self._agent, self._policy, self._optimizer = agent, policy, optimizer
        # Both are known once `prepare` has been traced.
        self.metric_names: list[str] = []  # The loss is first.
        self.why_unfused: str | None = None

    def prepare(
        self,
        state: LearnerState,
        batch: Transitions,
        importance: Any,
        threads: int | None,
        lookup: Lookup | None = None,
    ) -> Prepared:
        """Computes one batch's gradient, losses and metrics. Does not use the optimiser's moments.

        `importance` is (B,) and weighs each example's loss, or is None for equal weights. With a `lookup`, the batch
        holds only the ids of its frames.
        """

        def mean_loss(weights: Weights) -> tuple[jax.Array, Any]:
            assert self._agent.loss
            inputs = inputs_at(weights)
            losses, logged = _call_loss(self._agent.loss, inputs)
            metrics = _with_standard_metrics(inputs, logged)
            means = {name: jnp.mean(values) for name, values in metrics.items()}
            return jnp.mean(losses if importance is None else losses * importance), (losses, means)

        # Each state looks its own frames up, so that XLA can do so within the first operation that reads them.
        stack, frames = self._policy.spec.stack_size, batch.frames
        firsts = 0, frames.shape[1] - stack
        states = [
            self._policy.model.states((lookup or jnp.asarray)(frames[:, i : i + stack])) for i in firsts
        ]
        with (
            self._policy.compute.tracing(threads),
            self._agent.part_bindings.applied(),
            torso.reading_in_place(*zip(states, [frames] * 2, firsts, strict=True)),
        ):
            inputs_at = self._loss_inputs(state, batch, *states)
            (loss, (losses, means)), gradient = self._differentiate(mean_loss, state)
        self.metric_names = ["loss", *("own_loss" if name == "loss" else name for name in means)]
        return Prepared(gradient, jnp.stack([loss, *means.values()]), losses)

    def _loss_inputs(
        self, state: LearnerState, batch: Transitions, plain: jax.Array, plain_next: jax.Array
    ) -> Callable[[Weights], LossInputs]:
        """Returns what the loss receives, as a function of the weights that are differentiated.

        It traces every forward pass that a loss might read. XLA drops the passes whose results are not used.
        `plain` and `plain_next` are the batch's states and next states, before any augmentation.
        """
        agent, model = self._agent, self._policy.model
        target = state.online if agent.uses_rollouts else state.target
        key = jax.random.fold_in(state.key, state.updates)
        our_keys = jax.random.split(jax.random.fold_in(key, _OUR_KEYS), 5)
        state_key, next_key, calls_key, *augment_keys = our_keys
        states = _augmented(agent.augment, plain, augment_keys[0])
        target_output = model.apply(target, states, state_key, True)
        next_states, at_next = None, None
        if not agent.uses_rollouts:  # A rollout's batches already hold their returns, so need no next state.
            next_states = _augmented(agent.augment, plain_next, augment_keys[1])
            at_next = [model.apply(each, next_states, next_key, True) for each in (target, state.online)]
        stops = batch.terminal if agent.bootstrap_on_timeout else batch.terminal | batch.truncated

        def inputs_at(weights: Weights) -> LossInputs:
            online = model.apply(weights, states, state_key, True)
            if agent.uses_rollouts and online.scores is not None:
                raise UserError("Rollouts need a network that acts on q_values, and this one gives scores.")
            next_target, next_online = at_next or [jax.lax.stop_gradient(online)] * 2
            keys = (jax.random.fold_in(calls_key, call) for call in itertools.count())

            def apply_target(states: jax.Array) -> NetworkOutput:
                with torso.intercept():  # The fused step must see only the online network's calls.
                    return model.apply(target, states, next(keys), True)

            return LossInputs(
                online=online,
                next_target=next_target,
                next_online=next_online,
                next_chooser=next_online if agent.double_q else next_target,
                action=jnp.asarray(batch.action),
                reward=jnp.asarray(batch.reward),
                discount=jnp.where(stops, 0.0, batch.discount),
                key=key,
                state=states,
                next_state=next_states,
                target=target_output,
                # `Partial` makes a function a pytree, so that a loss under `jax.jit` can take all the inputs.
                apply=Partial(lambda states: model.apply(weights, states, next(keys), True)),
                apply_target=Partial(apply_target),
            )

        return inputs_at

    def _differentiate(self, mean_loss: Callable[[Weights], Any], state: LearnerState) -> Any:
        """Returns the results of `mean_loss`, and its gradient. It may trace that function twice."""
        try:
            site = fused.find_site(mean_loss, state.online, self._optimizer)
            if isinstance(site, torso.Site):
                with blaming("The optimiser"):
                    settings = self._optimizer.settings_at(state.optimizer)
                return fused.differentiate(mean_loss, state.online, site, settings)
            self.why_unfused = site
            return jax.value_and_grad(mean_loss, has_aux=True)(state.online)
        except (ValueError, NotImplementedError) as error:
            # JAX finds this only after the user's code has returned.
            if not (places := defined_at(self._agent.loss) + defined_at(self._agent.network)):
                raise
            problem = f"JAX cannot take the gradient of the loss or the network{places}"
            raise UserError(f"{problem}: {first_line(error)}") from error

    def apply(self, state: LearnerState, gradient: Weights) -> LearnerState:
        """Takes the optimiser's plain step. Does not use `state.target`."""
        with blaming("The optimiser"), self._agent.part_bindings.applied():
            updates, optimizer = self._optimizer.update(gradient, state.optimizer, state.online)
            online = optax.apply_updates(state.online, updates)
        # Only "params" is trained. Weight decay would otherwise shrink the other Flax collections too.
        online = {name: online[name] if name == "params" else old for name, old in state.online.items()}
        return state._replace(online=online, optimizer=optimizer, updates=state.updates + 1)

    def several(
        self,
        state: LearnerState,
        target: Weights,
        frames: Any,
        packed: jax.Array,
        lookup: Lookup | None = None,
    ) -> tuple[LearnerState, jax.Array, jax.Array]:
        """Makes one update per batch in a single call. Returns the state, the summed metrics and all the losses.

        `packed` holds the transitions. With a `lookup` it also holds their frames' ids, and `frames` is None.
        """

        def step(state: LearnerState, inputs: tuple[Any, jax.Array]) -> tuple[LearnerState, Any]:
            batch, importance = unpack(inputs[1])
            batch = batch if lookup else batch._replace(frames=inputs[0])
            prepared = self.prepare(state._replace(target=target), batch, importance, None, lookup)
            return self.apply(state, prepared.gradient), (prepared.metrics, prepared.losses)

        packed = to_device(packed) if self._policy.compute.pins_memory else packed
        count = packed.shape[1] // self._agent.batch_size
        frames = None if lookup else frames.reshape(count, -1, *frames.shape[1:])
        batches = frames, packed.reshape(len(packed), count, -1).swapaxes(0, 1)
        unroll = 0 if count <= _MOST_UNROLLED else 1  # 0 means that there is no loop at all.
        state, (metrics, losses) = jax.lax.scan(step, state, batches, unroll=unroll)
        return state, metrics.sum(axis=0), losses.ravel()


def _augmented(augment: Augmentation | None, states: jax.Array, key: jax.Array) -> jax.Array:
    if not augment:
        return states
    result: Any = None
    with contextlib.suppress(TypeError), blaming("Agent.augment"):
        result = augment(states, key)
    if (found := getattr(result, "shape", None)) != states.shape:
        raise UserError(
            f"Agent.augment{defined_at(augment)} must take states and a key, and return states of the same "
            f"shape, {states.shape}, not {found}."
        )
    return result


def _call_loss(loss: Loss, inputs: LossInputs) -> tuple[jax.Array, Mapping[str, jax.Array]]:
    """Returns each example's loss and the loss's own metrics, or says what is wrong with that function."""
    name = f"Agent.loss{defined_at(loss)}"
    with blaming("Agent.loss"):
        try:
            result = loss(inputs)
        except (AttributeError, TypeError, IndexError) as error:
            if "None" in first_line(error):
                raise _lacking_output(inputs, error) from error
            if own_line(error):
                raise
            raise UserError(
                f"{name} must take a LossInputs from a network that suits it, and have a default or a binding "
                f"for each other argument ({first_line(error)})."
            ) from error
    losses, logged = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if (found := getattr(losses, "shape", type(losses).__name__)) != inputs.action.shape:
        hint = " Leave out the mean over the batch, which the learner takes." if found == () else ""
        raise UserError(f"{name} must return a loss per example, {inputs.action.shape}, not {found}.{hint}")
    if not isinstance(logged, Mapping) or not all(
        isinstance(key, str) and isinstance(value, _NUMBERS) for key, value in logged.items()
    ):
        raise UserError(f"The second result of {name} must be a dict from names to arrays.")
    return losses, logged


def _lacking_output(inputs: LossInputs, error: Exception) -> UserError:
    filled = [name for name, value in inputs.online._asdict().items() if value is not None]
    place = f", at {line}" if (line := own_line(error)) else ""
    hint = " With rollouts there is no next_state either." if inputs.next_state is None else ""
    return UserError(
        f"Agent.loss reads an output that Agent.network does not give ({first_line(error)}){place}. The "
        f"network gives only {', '.join(filled)}: bind a network and a loss that belong together.{hint}"
    )


def _with_standard_metrics(inputs: LossInputs, logged: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Adds the metrics that every agent reports to those of the loss, where the network has the outputs for them."""
    metrics = dict(logged)
    if (q_values := inputs.online.q_values) is not None:
        value = select(q_values, inputs.action)
        metrics.setdefault("td_error", jnp.abs(td_error(inputs)))
        metrics.setdefault("mean_value", value)
        metrics.setdefault("advantage", value - q_values.mean(axis=1))
    if (features := inputs.online.features) is not None:
        metrics["dead_units"] = (features == 0).all(axis=0)
    return metrics
