"""The one learner. Online and offline training differ only in where its batches come from."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from batch_rl import kernels
from batch_rl.agents._interfaces import LossInputs, select
from batch_rl.agents._losses import td_error
from batch_rl.agents._policy import Policy, Weights
from batch_rl.agents._settings import Agent, Optimizer
from batch_rl.dataset._files import Array
from batch_rl.dataset._gather import Transitions
from batch_rl.errors import UserError

_CALLS_PER_FETCH = 64  # Metrics are fetched late, so that the host never waits for them.

Metrics = dict[str, jax.Array]


class LearnerState(NamedTuple):
    online: Weights
    target: Weights
    optimizer: Any
    key: jax.Array  # With `updates`, it gives each update its own key.
    updates: jax.Array


class Learner:
    def __init__(self, agent: Agent, optimizer: Optimizer, policy: Policy, seed: int):
        self._agent = agent
        self._policy = policy
        self._optimizer = optimizer.build()
        self._seed = seed
        # The target weights go in beside the rest of the state, which is donated and updated in place.
        self._update = jax.jit(self._trace_updates, donate_argnums=0, static_argnums=4)
        self._copy = jax.jit(lambda weights: jax.tree.map(jnp.copy, weights))
        self._unfetched: list[tuple[int, Metrics]] = []
        self._sums: collections.defaultdict[str, float] = collections.defaultdict(float)
        self._counted = 0
        self.state: LearnerState

    def _fresh_state(self) -> LearnerState:
        init_key, key = jax.random.split(jax.random.PRNGKey(self._seed))
        weights = self._policy.init(init_key)
        return LearnerState(weights, None, self._optimizer.init(weights), key, jnp.zeros((), jnp.int32))

    def state_shapes(self) -> LearnerState:
        shapes = jax.eval_shape(self._fresh_state)
        return shapes._replace(target=shapes.online)

    def initialise(self, weights: Weights = None) -> None:
        """Starts from fresh weights, or from the ones given."""
        state = jax.jit(self._fresh_state)()
        online = state.online if weights is None else weights
        self.state = state._replace(online=online, target=self._copy(online))

    def check(self) -> None:
        """Traces an update without running it, so that a network and a loss that do not fit fail early."""
        spec, size = self._policy.spec, self._agent.batch_size
        frames = np.zeros((size, spec.stack_size + 1, *spec.observation_shape), spec.observation_dtype)
        batch = Transitions(frames, *(np.zeros(size, kind) for kind in ("i4", "f4", "f4", "?", "?")))
        state = self.state_shapes()
        jax.eval_shape(self._trace_update, state, state.target, batch, None)

    def snapshot(self) -> Weights:
        """A copy of the online weights that later updates leave alone."""
        return self._copy(self.state.online)

    def learn(self, batches: Transitions, steps: Sequence[int], importance: Array | None = None) -> list[Any]:
        """Makes an update per entry of `steps`, each on the next `batch_size` transitions.

        `steps` says at which step of the run each update falls due, and so when the target is synced.
        Returns the examples' losses in pieces that are still on the device.
        """
        agent, compute = self._agent, self._policy.compute
        period = agent.target_update_period
        syncs = [step // period > (step - agent.update_period) // period for step in steps]
        # Only two sizes of call get compiled: a whole round, and one update.
        count = len(steps) if compute.accelerator and not any(syncs[:-1]) else 1
        losses = []
        for first in range(0, len(steps), count):
            rows = slice(first * agent.batch_size, (first + count) * agent.batch_size)
            piece = Transitions(*(column[rows] for column in batches))
            inputs = compute.to_device((piece, None if importance is None else importance[rows]))
            target = self.state.target
            state, metrics, piece_losses = self._update(
                self.state._replace(target=None), target, *inputs, count
            )
            self.state = state._replace(
                target=self._copy(state.online) if syncs[first + count - 1] else target
            )
            self._unfetched.append((count, metrics))
            losses.append(piece_losses)
        if len(self._unfetched) > _CALLS_PER_FETCH:
            self._fetch(len(self._unfetched) // 2)
        return losses

    def take_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""
        self._fetch(len(self._unfetched))
        means = {name: total / self._counted for name, total in self._sums.items()}
        self._sums.clear()
        self._counted = 0
        return means

    def _fetch(self, calls: int) -> None:
        fetched, self._unfetched = self._unfetched[:calls], self._unfetched[calls:]
        for count, metrics in fetched:
            values = {name: float(self._policy.compute.to_host(value)) for name, value in metrics.items()}
            if not math.isfinite(values["loss"]):
                raise UserError(
                    f"The loss became {values['loss']}, so training has stopped. Finished iterations are "
                    "intact. Lower Optimizer.learning_rate, or check the rewards and the loss, in a new run."
                )
            self._counted += count
            for name, value in values.items():
                self._sums[name] += count * value

    def _trace_updates(
        self, state: LearnerState, target: Weights, batches: Transitions, importance: Any, count: int
    ) -> tuple[LearnerState, Metrics, jax.Array]:
        if count == 1:
            state, (metrics, losses) = self._trace_update(state, target, batches, importance)
            return state, metrics, losses
        split = jax.tree.map(
            lambda column: column.reshape(count, -1, *column.shape[1:]), (batches, importance)
        )
        state, (metrics, losses) = jax.lax.scan(lambda s, x: self._trace_update(s, target, *x), state, split)
        return state, jax.tree.map(jnp.mean, metrics), losses.ravel()

    def _trace_update(
        self, state: LearnerState, target: Weights, batch: Transitions, importance: Any
    ) -> tuple[LearnerState, tuple[Metrics, jax.Array]]:
        agent, policy = self._agent, self._policy
        stack = policy.spec.stack_size
        stops = batch.terminal if agent.bootstrap_on_timeout else batch.terminal | batch.truncated
        with kernels.use_path(policy.compute.kernels):
            next_target = policy.apply(target, batch.frames[:, -stack:])
            next_online = policy.apply(state.online, batch.frames[:, -stack:])

            def objective(weights: Weights) -> tuple[jax.Array, Any]:
                inputs = LossInputs(
                    online=policy.apply(weights, batch.frames[:, :stack]),
                    next_target=next_target,
                    next_online=next_online,
                    next_chooser=next_online if agent.double_q else next_target,
                    action=jnp.asarray(batch.action),
                    reward=jnp.asarray(batch.reward),
                    discount=jnp.where(stops, 0.0, batch.discount),
                    key=jax.random.fold_in(state.key, state.updates),
                )
                losses, metrics = self._evaluate_loss(inputs)
                return jnp.mean(losses if importance is None else losses * importance), (metrics, losses)

            online, optimizer, loss, results = kernels.descend(
                objective, state.online, state.optimizer, self._optimizer
            )
        metrics, losses = results
        state = state._replace(online=online, optimizer=optimizer, updates=state.updates + 1)
        return state, ({**metrics, "loss": loss}, losses)

    def _evaluate_loss(self, inputs: LossInputs) -> tuple[jax.Array, Metrics]:
        assert self._agent.loss
        try:
            result = self._agent.loss(inputs)
        except (AttributeError, TypeError) as error:
            if "None" not in str(error):
                raise
            filled = [name for name, value in inputs.online._asdict().items() if value is not None]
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
        return losses, {name: jnp.mean(values) for name, values in logged.items()}
