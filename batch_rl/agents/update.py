"""One update, as pure functions for `jax.jit`: a half that reads the weights, and a half that changes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from batch_rl.agents._gradient import descend, differentiate
from batch_rl.agents.interfaces import LossInputs, select
from batch_rl.agents.losses import td_error
from batch_rl.agents.policy import Policy, Weights
from batch_rl.agents.settings import Agent
from batch_rl.dataset.gather import Transitions
from batch_rl.errors import UserError
from batch_rl.kernels.fused import IdleRows

# Updates in one call. XLA optimises less inside a loop: on its CPU back end, an update there is four times slower.
_MOST_UNROLLED = 4

# From the ids of frames to those frames. It is a pytree, and so can be an argument of a call.
Lookup = Callable[[Any], Any]


class LearnerState(NamedTuple):
    online: Weights
    target: Weights  # None with rollouts.
    optimizer: Any
    key: jax.Array  # With `updates`, it gives each update its own key.
    updates: jax.Array


class Prepared(NamedTuple):
    """An update that has been worked out, and not yet applied."""

    gradient: Any
    metrics: jax.Array  # In the order of `Update.metric_names`. One array is one transfer.
    losses: jax.Array  # (B,)


class Update:
    def __init__(self, agent: Agent, policy: Policy, optimizer: optax.GradientTransformation):
        self._agent, self._policy, self._optimizer = agent, policy, optimizer
        # Both are known once `prepare` has been traced.
        self.metric_names: list[str] = []  # The loss is first.
        self.why_unfused: str | None = None

    def prepare(
        self, state: LearnerState, batch: Transitions, importance: Any, threads: int | None
    ) -> Prepared:
        agent, policy = self._agent, self._policy
        stack = policy.spec.stack_size
        stops = batch.terminal if agent.bootstrap_on_timeout else batch.terminal | batch.truncated
        with policy.compute.tracing(threads):
            # A rollout's batches have their returns, and so need no next state.
            at_next = (
                []
                if agent.uses_rollouts
                else [
                    policy.apply(weights, batch.frames[:, -stack:])
                    for weights in (state.target, state.online)
                ]
            )

            def objective(weights: Weights) -> tuple[jax.Array, Any]:
                online = policy.apply(weights, batch.frames[:, :stack])
                if agent.uses_rollouts and online.scores is not None:
                    raise UserError(
                        "Rollouts need a network that acts on its q_values, and this one gives scores."
                    )
                next_target, next_online = at_next or [jax.lax.stop_gradient(online)] * 2
                inputs = LossInputs(
                    online=online,
                    next_target=next_target,
                    next_online=next_online,
                    next_chooser=next_online if agent.double_q else next_target,
                    action=jnp.asarray(batch.action),
                    reward=jnp.asarray(batch.reward),
                    discount=jnp.where(stops, 0.0, batch.discount),
                    key=jax.random.fold_in(state.key, state.updates),
                )
                losses, means = self._evaluate_loss(inputs)
                return jnp.mean(losses if importance is None else losses * importance), (losses, means)

            gradient, loss, results, self.why_unfused = differentiate(
                objective, state.online, self._optimizer
            )
        losses, means = results
        self.metric_names = ["loss", *means]
        return Prepared(gradient, jnp.stack([loss, *means.values()]), losses)

    def apply(
        self, state: LearnerState, prepared: Prepared, idle: IdleRows | None = None
    ) -> tuple[LearnerState, jax.Array, IdleRows | None]:
        """Returns the new state, the metrics and the new `idle`. Does not use `state.target`."""
        online, optimizer, finite, idle = descend(
            prepared.gradient, state.online, state.optimizer, self._optimizer, idle
        )
        state = state._replace(online=online, optimizer=optimizer, updates=state.updates + 1)
        return state, jnp.where(finite, prepared.metrics, jnp.nan), idle

    def several(
        self,
        state: LearnerState,
        target: Weights,
        frames: jax.Array,
        columns: jax.Array,
        lookup: Lookup | None = None,
    ) -> tuple[LearnerState, jax.Array, jax.Array]:
        """An update per batch, in one call. Returns the state, the summed metrics and all the losses.

        `columns` has a float32 row per field of `Transitions` after `frames`, and the importance weights.
        With a `lookup`, `frames` holds only ids.
        """

        def step(state: LearnerState, inputs: tuple[jax.Array, jax.Array]) -> tuple[LearnerState, Any]:
            frames, (action, reward, discount, terminal, truncated, importance) = inputs
            frames = lookup(frames) if lookup else frames
            fields: Any = (frames, action.astype(jnp.int32), reward, discount, terminal > 0, truncated > 0)
            prepared = self.prepare(state._replace(target=target), Transitions(*fields), importance, None)
            state, metrics, _ = self.apply(state, prepared)
            return state, (metrics, prepared.losses)

        size = self._agent.batch_size
        batches = (
            frames.reshape(-1, size, *frames.shape[1:]),
            columns.reshape(len(columns), -1, size).swapaxes(0, 1),
        )
        unroll = 0 if len(batches[0]) <= _MOST_UNROLLED else 1  # 0 means that there is no loop at all.
        state, (metrics, losses) = jax.lax.scan(step, state, batches, unroll=unroll)
        return state, metrics.sum(axis=0), losses.ravel()

    def _evaluate_loss(self, inputs: LossInputs) -> tuple[jax.Array, dict[str, jax.Array]]:
        assert self._agent.loss
        try:
            result = self._agent.loss(inputs)
        except (AttributeError, TypeError) as error:
            if "None" not in str(error):
                raise
            filled = [
                name
                for name, value in inputs.online._asdict().items()
                if value is not None and name != "features"
            ]
            raise UserError(
                f"Agent.loss reads an output that Agent.network does not give ({error}). The network gives "
                f"only {', '.join(filled)}: bind a network and a loss that belong together."
            ) from error
        losses, logged = result if isinstance(result, tuple) else (result, {})
        if jnp.shape(losses) != inputs.action.shape:
            raise UserError(
                f"Agent.loss must return a loss per example, {inputs.action.shape}, not {jnp.shape(losses)}."
            )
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
        return losses, {name: jnp.mean(values) for name, values in logged.items()}
