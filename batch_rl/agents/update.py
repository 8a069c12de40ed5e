"""One update, as pure functions for `jax.jit`: a half that reads the weights, and a half that changes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from batch_rl.agents._gradient import descend, differentiate
from batch_rl.agents._objective import Objective
from batch_rl.agents.policy import Policy, Weights
from batch_rl.agents.settings import Agent
from batch_rl.errors import UserError
from batch_rl.kernels.fused import IdleRows
from batch_rl.sampling.plan import Transitions
from batch_rl.usercode.blame import blaming, defined_at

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

    gradient: Any
    metrics: jax.Array  # Ordered as `Update.metric_names`, and stacked so that they take one transfer.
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
        """Computes one batch's gradient, losses and metrics. Does not use `state.optimizer`."""
        key = jax.random.fold_in(state.key, state.updates)
        with self._policy.compute.tracing(threads):
            weights = state.online, state.target
            objective = Objective(self._agent, self._policy.model, weights, batch, importance, key)
            try:
                gradient, loss, results, self.why_unfused = differentiate(
                    objective, state.online, self._optimizer
                )
            except (ValueError, NotImplementedError) as error:
                # JAX finds this only after the user's code has returned.
                if not (places := defined_at(self._agent.loss) + defined_at(self._agent.network)):
                    raise
                raise UserError(
                    f"JAX cannot take the gradient of the loss or the network{places}: {str(error).splitlines()[0]}"
                ) from error
        losses, means = results
        self.metric_names = ["loss", *("own_loss" if name == "loss" else name for name in means)]
        return Prepared(gradient, jnp.stack([loss, *means.values()]), losses)

    def apply(
        self, state: LearnerState, prepared: Prepared, idle: IdleRows | None = None
    ) -> tuple[LearnerState, jax.Array, IdleRows | None]:
        """Takes the optimiser's step. Returns the new state, the metrics and the new `idle` counts.

        The metrics are NaN if the step found a weight that is not finite. Does not use `state.target`.
        """
        with blaming("The optimiser"), self._agent.part_bindings.applied():
            online, optimizer, finite, idle = descend(
                prepared.gradient, state.online, state.optimizer, self._optimizer, idle
            )
        # Only "params" is trained. Weight decay would otherwise shrink the other Flax collections too.
        online = {name: online[name] if name == "params" else old for name, old in state.online.items()}
        state = state._replace(online=online, optimizer=optimizer, updates=state.updates + 1)
        # If the loss is already not finite, keep the other metrics as they are, since they help to find the
        # cause.
        reported = finite | ~jnp.isfinite(prepared.metrics[0])
        return state, jnp.where(reported, prepared.metrics, jnp.nan), idle

    def several(
        self,
        state: LearnerState,
        target: Weights,
        frames: jax.Array,
        columns: jax.Array,
        lookup: Lookup | None = None,
    ) -> tuple[LearnerState, jax.Array, jax.Array]:
        """Makes one update per batch in a single call. Returns the state, the summed metrics and all the losses.

        For T transitions, `columns` is (6, T) float32: a row for each field of `Transitions` after `frames`,
        and then the importance weights. With a `lookup`, `frames` holds only ids.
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
