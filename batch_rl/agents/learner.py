"""The learner that every agent uses. Online and offline training differ only in where its batches come from."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from batch_rl.agents._pinned import Outbox
from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.policy import Policy, Weights
from batch_rl.agents.settings import Agent
from batch_rl.agents.update import LearnerState, Lookup, Prepared, Update
from batch_rl.errors import UserError
from batch_rl.kernels.descent import Descent
from batch_rl.kernels.fused import Fusable, PartialGradient, cost_of_doing_without, is_light
from batch_rl.sampling.packed import pack, set_importance
from batch_rl.sampling.plan import Transitions
from batch_rl.system.arrays import Array
from batch_rl.usercode.blame import blaming, defined_at, first_line

_CALLS_PER_FETCH = 64  # Metrics are fetched late, so that the host never waits for them.
_CALLS_AHEAD = 4  # How far the host may run ahead of a GPU.
_stack = jax.jit(jnp.stack)
_copy = jax.jit(lambda weights: jax.tree.map(jnp.copy, weights))


class Learner:
    """Holds an agent's weights and optimiser state, and updates them from batches.

    Call `initialise` or set `state` first. Then call `learn`, or its two halves `prepare` and `apply`.
    """

    def __init__(self, agent: Agent, optimizer: Optimizer, policy: Policy, seed: int):
        self.threads: int | None = None  # The most that a gradient's forward passes may use. None means all.
        self._agent = agent
        self._policy = policy
        with agent.part_bindings.applied():
            self._optimizer = optimizer.build()
        self._own_optimizer = optimizer.factory
        self._seed = seed
        self._update = Update(agent, policy, self._optimizer)
        self._prepare = policy.compute.jit(self._update.prepare, static_argnums=3)
        # The next two are passed the state without the target weights, and overwrite it in place.
        self._apply = policy.compute.jit(self._update.apply, donate_argnums=0)
        self._several = policy.compute.jit(self._update.several, donate_argnums=0)
        self._outbox = Outbox(_CALLS_AHEAD) if policy.compute.pins_memory else None
        self._unfetched: list[jax.Array | Array] = []
        self._sums: list[Array] = []
        self._counted = 0
        self._state: LearnerState
        self._descent: Descent | None = None  # While it holds the arrays of `_state`.

    @property
    def weights(self) -> Weights:
        """The online weights, which the next update overwrites."""
        return self._state.online

    @property
    def state(self) -> LearnerState:
        """The state that a checkpoint saves. Reading it updates any moments that the fused step has skipped."""
        if self._descent:
            self._descent.catch_up()
            self._descent = None  # The next one copies any array of which the caller has kept a view.
        return self._state

    @state.setter
    def state(self, state: LearnerState) -> None:
        # A call with a pinned argument commits its results to the device, and would otherwise compile twice.
        if self._outbox:
            state = jax.device_put(state, next(iter(state.updates.devices())))
        self._state, self._descent = state, None

    def _first_state(self, weights: Weights = None) -> LearnerState:
        init_key, key = jax.random.split(jax.random.PRNGKey(self._seed))
        online = self._policy.model.init(init_key) if weights is None else weights
        with blaming("The optimiser"), self._agent.part_bindings.applied():
            moments = self._optimizer.init(online)  # Some optimisers keep a copy of the first weights.
        target = None if self._agent.uses_rollouts else _copy(online)
        return LearnerState(online, target, moments, key, jnp.zeros((), jnp.int32))

    def state_shapes(self) -> LearnerState:
        return jax.eval_shape(self._first_state, self._policy.weight_shapes())

    def initialise(self, weights: Weights = None) -> None:
        """Starts from fresh weights, or from a copy of the ones given."""
        self.state = jax.jit(self._first_state)(weights)

    def check(self) -> list[str]:
        """Traces an update without running it, so that a network and a loss that do not fit fail early.

        The trace also decides how the update is compiled. Returns notes on variables that are not trained, and on a
        step that the CPU kernels cannot take.
        """
        spec, size = self._policy.spec, self._agent.batch_size
        frames = np.zeros((size, spec.stack_size + 1, *spec.observation_shape), spec.observation_dtype)
        batch = Transitions(frames, *(np.zeros(size, kind) for kind in ("i4", "f4", "f4", "?", "?")))
        shapes = self.state_shapes()
        traced = self._prepare.trace(self._without_moments(shapes), batch, None, self.threads)
        if is_light(traced.out_info.gradient):  # JAX reuses the trace, since it is of the very same function.
            self._prepare = self._policy.compute.jit(
                self._prepare.__wrapped__, is_light=True, static_argnums=3
            )
        if self._own_optimizer:
            self._check_optimizer(shapes)
        notes = list(self._policy.model.notes)
        if frames.ndim == 4 and frames.dtype == np.uint8 and (reason := self._update.why_unfused):
            notes.append(
                f"Updates cannot take the CPU kernels' fused step, which is the fastest: {reason}. "
                + cost_of_doing_without(traced, shapes.online, size)
            )
        return notes

    def _check_optimizer(self, shapes: LearnerState) -> None:
        """Traces a step of the user's optimiser, which would otherwise first run, and fail, after the warm-up."""
        try:
            with blaming("The optimiser"), self._agent.part_bindings.applied():
                jax.eval_shape(self._optimizer.update, shapes.online, shapes.optimizer, shapes.online)
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"The transformation from Optimizer.factory{defined_at(self._own_optimizer)} gets only the "
                f"gradient, its state and the weights, and fails on those ({first_line(error)})."
            ) from error

    def snapshot(self) -> Weights:
        """Returns a copy of the online weights that later updates leave alone."""
        copy = _copy(self._state.online)
        return jax.block_until_ready(copy) if self._descent else copy  # That would not wait for JAX.

    def learn(
        self,
        batches: Transitions | Array,
        steps: Sequence[int],
        importance: Array | None = None,
        lookup: Lookup | None = None,
    ) -> list[jax.Array]:
        """Makes one update per entry of `steps`, each on the next `batch_size` transitions.

        Args:
            batches: `len(steps) * batch_size` transitions. On the accelerator path they may be packed already.
            steps: the step of the run at which each update falls due. These decide when the target is synced.
            importance: the weight of each transition's loss, or None for equal weights.
            lookup: if given, `batches.frames` holds ids, and this function turns them into frames.

        Returns:
            Each transition's loss, in consecutive pieces that are still on the device.
        """
        if self._policy.compute.accelerator:
            packed = pack(batches, has_ids=bool(lookup)) if isinstance(batches, Transitions) else batches
            if importance is not None:
                set_importance(packed, importance)
            return self._learn_on_device(None if lookup else batches[0], packed, steps, lookup)
        losses = []
        for step, rows in self._each_batch(steps):
            piece = Transitions(*(column[rows] for column in batches))
            piece = piece._replace(frames=lookup(piece.frames)) if lookup else piece
            losses.append(
                self.apply(self.prepare(piece, None if importance is None else importance[rows]), step)
            )
        return losses

    def _each_batch(self, steps: Sequence[int]) -> Iterator[tuple[int, slice]]:
        size = self._agent.batch_size
        return ((step, slice(number * size, (number + 1) * size)) for number, step in enumerate(steps))

    def prepare(self, batch: Transitions, importance: Array | None) -> Prepared:
        """Computes one batch's gradient. It changes nothing, so it can run on a thread while the agent acts."""
        return self._prepare(self._without_moments(self._state), batch, importance, self.threads)

    def _without_moments(self, state: LearnerState) -> LearnerState:
        """Leaves out what `prepare` never reads, since each array adds to the time of a call."""
        fusable = isinstance(self._optimizer, Fusable)
        return state._replace(optimizer=self._optimizer.without_moments(state.optimizer) if fusable else None)

    def apply(self, prepared: Prepared, step: int) -> jax.Array:
        """Applies the result of `prepare` as the update that is due at `step`. Returns each example's loss."""
        if isinstance(prepared.gradient, PartialGradient):
            self._descend(prepared, step)
        else:
            state = self._apply(self._state._replace(target=None), prepared.gradient)
            self._advance(state, prepared.metrics, [step])
        return prepared.losses

    def _descend(self, prepared: Prepared, step: int) -> None:
        online, _, optimizer, key, updates = self._state
        if not self._descent:
            threads = self._policy.compute.threads
            self._descent = Descent(
                prepared.gradient.site, self._optimizer, online, optimizer, updates, threads
            )
        descent, metrics = self._descent, np.array(prepared.metrics)
        # If the loss is already not finite, the other metrics stay, since they help to find the cause.
        if not descent.step(prepared.gradient) and np.isfinite(metrics[0]):
            metrics[:] = np.nan
        # A new dictionary tells those who keep a memo that the weights have changed.
        self._advance(
            LearnerState(dict(descent.variables), None, descent.state, key, descent.steps), metrics, [step]
        )

    def wait(self) -> None:
        """Blocks until the device has finished the latest update."""
        self._state.updates.block_until_ready()

    def _learn_on_device(
        self, frames: Array | None, packed: Array, steps: Sequence[int], lookup: Lookup | None
    ) -> list[jax.Array]:
        # A call makes either all of these updates or one, so that few shapes have to be compiled.
        if len(steps) > 1 and self._syncs_target(steps[0], steps[-2]):
            return [
                self._learn_on_device(
                    None if frames is None else frames[rows], packed[:, rows], [step], lookup
                )[0]
                for step, rows in self._each_batch(steps)
            ]
        online, target, *rest = self._state
        # A compiled call takes numpy arrays several times faster than `device_put` does.
        slot = self._outbox and self._outbox.put(packed)
        state, metrics, losses = self._several(
            LearnerState(online, None, *rest), target, frames, slot.array if slot else packed, lookup
        )
        if slot:
            slot.reader = metrics
        self._advance(state, metrics, steps)
        return [losses]

    def _syncs_target(self, first: int, last: int) -> bool:
        """Whether the target is synced after any of the updates that are due from step `first` to step `last`."""
        period = self._agent.target_update_period
        return (
            last // period > (first - self._agent.update_period) // period and not self._agent.uses_rollouts
        )

    def _advance(self, state: LearnerState, metrics: jax.Array | Array, steps: Sequence[int]) -> None:
        self._state = LearnerState(state.online, self._state.target, *state[2:])
        if self._syncs_target(steps[-1], steps[-1]):
            self._state = self._state._replace(target=self.snapshot())
        self._unfetched.append(metrics)
        self._counted += len(steps)
        if len(self._unfetched) > _CALLS_PER_FETCH:
            self._fetch(_CALLS_PER_FETCH // 2)

    def take_metrics(self) -> dict[str, float]:
        """Returns each metric's mean over the updates since the last call."""
        if not self._counted:
            return {}
        self._fetch(len(self._unfetched))
        means = np.sum(self._sums, axis=0) / self._counted
        self._sums, self._counted = [], 0
        return dict(zip(self._update.metric_names, means.tolist(), strict=True))

    def _fetch(self, calls: int) -> None:
        fetched, self._unfetched = self._unfetched[:calls], self._unfetched[calls:]
        if self._policy.compute.accelerator and calls == _CALLS_PER_FETCH // 2:
            rows = np.array(_stack(fetched), np.float64)  # Each transfer takes about as long as an update.
        else:  # `device_get` is far slower than this.
            rows = np.array([np.asarray(metrics) for metrics in fetched], np.float64)
        self._sums.append(rows.sum(axis=0))
        if not np.isfinite(self._sums[-1][0]):
            raise self._not_finite(rows[~np.isfinite(rows[:, 0])][0])

    def _not_finite(self, metrics: Array) -> UserError:
        """Returns an error that suggests a cause, given the `metrics` of the first call whose loss was not finite."""
        stopped = f"The loss became {metrics[0]}, so training has stopped. Finished iterations are intact."
        if not (place := defined_at(self._agent.loss)):
            return UserError(
                f"{stopped} Lower Optimizer.learning_rate, or check the rewards and the network, in a new run."
            )
        values = dict(zip(self._update.metric_names[1:], np.isfinite(metrics[1:]), strict=True))
        if values.get("td_error"):
            named = ", ".join(name for name, finite in values.items() if not finite)
            return UserError(
                f"{stopped} The network's values were still finite, so the cause is in Agent.loss{place}"
                f". Look for a logarithm, a root or a division{f' behind its {named}' if named else ''}."
            )
        return UserError(
            f"{stopped} A gradient of Agent.loss{place} may not have been finite, as that of a root or a norm is "
            "not at 0. Otherwise lower Optimizer.learning_rate, or bind Optimizer.max_grad_norm, in a new run."
        )
