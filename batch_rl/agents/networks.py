"""The shipped networks. Each is a torso, which turns states into features, and a head of its own on top.

A network is built with `num_actions`, and maps a batch of states (B, *frame, stack_size) to a `NetworkOutput`.
In shapes, B is the batch size and A the number of actions. Choose a network and set its fields in gin:

    Agent.network = @QuantileNetwork
    QuantileNetwork.num_atoms = 50
"""

import contextlib
import contextvars
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from batch_rl.agents.interfaces import NetworkOutput
from batch_rl.agents.parts import Atoms, HeadSize, Positive, Share, Width, bindable
from batch_rl.agents.torsos import XAVIER, NatureTorso
from batch_rl.errors import UserError
from batch_rl.usercode.blame import defined_at

_HE = nn.initializers.he_normal()
_FAN_IN = nn.initializers.variance_scaling(1 / math.sqrt(3), "fan_in", "uniform")

PQN_TORSO = {"padding": "VALID", "layer_norm": True}  # The arguments of PQN's NatureTorso.
_logged_dtype: contextvars.ContextVar[str | None] = contextvars.ContextVar("logged_dtype", default=None)


@contextlib.contextmanager
def logged_as(dtype: str) -> Iterator[None]:
    """Tells networks inside the block the dtype in which observations are logged.

    The states' own dtype cannot show that they are pixels, since an augmentation or a loss may turn them into
    floats.
    """
    token = _logged_dtype.set(dtype)
    try:
        yield
    finally:
        _logged_dtype.reset(token)


def training_argument(method: Callable[..., Any], training: bool) -> dict[str, bool]:
    """Returns `{"training": training}` if the method has a parameter of that name, and otherwise an empty dict."""
    return {"training": training} if "training" in inspect.signature(method).parameters else {}


class Network(nn.Module):
    """The base class of the shipped networks. It applies a torso, and then the `head` that a subclass defines.

    Attributes:
        num_actions: the number of actions, which the run fills in.
        hidden_sizes: the layer widths of the MLP that is the default torso if states are not frames.
        torso: builds a module that replaces the default torso. The run fills it in from `Agent.torso`. The
            default for uint8 frames is `NatureTorso`.

    Example:
        class TwoLayers(Network):
            def head(self, features):
                return NetworkOutput(q_values=nn.Dense(self.num_actions)(nn.relu(nn.Dense(64)(features))))
    """

    num_actions: int
    hidden_sizes: Sequence[Width] = (128, 128)
    torso: Callable[[], nn.Module] | None = dataclasses.field(default=None, kw_only=True)

    # True starts the layers from Xavier weights, as in DQN. False starts them from `_FAN_IN`, as in C51.
    dqn_init: ClassVar[bool] = False

    @nn.compact
    def __call__(self, states: jax.Array, training: bool = False) -> NetworkOutput:
        features = self.features(states, training)
        output = self.head(features, **training_argument(self.head, training))
        output = output if isinstance(output, NetworkOutput) else NetworkOutput(q_values=output)
        return output._replace(features=features)

    def features(self, states: jax.Array, training: bool = False) -> jax.Array:
        """Applies the torso. Returns (B, features)."""
        pixels = (_logged_dtype.get() or states.dtype) == "uint8"
        if self.torso is None and pixels and states.ndim == 4:
            return self.nature_torso(NatureTorso)(states)
        if self.torso and getattr(self.torso, "func", self.torso) is NatureTorso:  # With or without bindings.
            return self.nature_torso(self.torso)(states)
        if self.torso:
            torso = self.torso()
            found = torso(states, **training_argument(torso.__call__, training))
            if not isinstance(found, jax.Array) or found.shape[:1] != states.shape[:1]:
                raise UserError(
                    f"Agent.torso{defined_at(self.torso)} must return one array, with a row per state."
                )
            return found.reshape(len(states), -1)
        # The MLP is not a submodule, because stored policies name its layers Dense_0, Dense_1 and so on.
        x = states.reshape(len(states), -1).astype(jnp.float32) / (255 if pixels else 1)
        for width in self.hidden_sizes:
            x = self.hidden(x, width)
        return x

    def nature_torso(self, build: Callable[..., nn.Module]) -> nn.Module:
        """Builds the `NatureTorso`, if the network uses one. Override this to pass `build` other arguments."""
        return build(kernel_init=XAVIER if self.dqn_init else _FAN_IN)

    def hidden(self, x: jax.Array, width: int) -> jax.Array:
        """Applies one layer of the MLP."""
        return nn.relu(self.dense(width)(x))

    def head(self, features: jax.Array) -> NetworkOutput:
        """Maps features (B, F) to a `NetworkOutput`, or to Q-values (B, A). It may also take a `training` flag."""
        raise UserError(f"A subclass of Network{defined_at(type(self))} must define head(self, features).")

    def dense(self, width: int) -> nn.Dense:
        """Returns a linear layer with `width` outputs, initialised as `dqn_init` says."""
        return nn.Dense(width, kernel_init=XAVIER if self.dqn_init else _FAN_IN)

    def per_action(self, features: jax.Array, count: int) -> jax.Array:
        """Applies a linear layer with `count` outputs for each action. Returns (B, A, count)."""
        return self.dense(self.num_actions * count)(features).reshape(-1, self.num_actions, count)


@bindable
class DQNNetwork(Network):
    """DQN's network (Mnih et al. 2015). A linear layer on the features gives `q_values`, (B, A)."""

    dqn_init: ClassVar[bool] = True

    def head(self, features: jax.Array) -> NetworkOutput:
        return NetworkOutput(q_values=self.per_action(features, 1)[..., 0])


@bindable
class DuelingNetwork(Network):
    """A duelling network (Wang et al. 2016), whose `q_values` (B, A) are a state's value plus centred advantages.

    The value and the advantages are linear in the same features. They have no hidden layers of their own.
    """

    dqn_init: ClassVar[bool] = True

    def head(self, features: jax.Array) -> NetworkOutput:
        advantages, value = self.dense(self.num_actions)(features), self.dense(1)(features)
        return NetworkOutput(q_values=value + advantages - advantages.mean(axis=1, keepdims=True))


@bindable
class PQNNetwork(Network):
    """PQN's network (Gallici et al. 2024), which gives `q_values`, (B, A).

    Its torso is unpadded, and has layer normalisation before each ReLU.
    """

    def nature_torso(self, build: Callable[..., nn.Module]) -> nn.Module:
        return build(kernel_init=_HE, **({} if self.torso else PQN_TORSO))

    def hidden(self, x: jax.Array, width: int) -> jax.Array:
        return nn.relu(nn.LayerNorm()(nn.Dense(width, kernel_init=_HE)(x)))

    def head(self, features: jax.Array) -> NetworkOutput:
        return NetworkOutput(q_values=nn.Dense(self.num_actions)(features))


@bindable
class MultiHeadNetwork(Network):
    """An ensemble of linear Q-value heads on one torso, for `multi_head_loss`.

    `heads` is (B, A, num_heads). `q_values` is their mean, on which the agent acts.
    """

    num_heads: HeadSize = 200

    def head(self, features: jax.Array) -> NetworkOutput:
        heads = self.per_action(features, self.num_heads)
        return NetworkOutput(q_values=heads.mean(axis=-1), heads=heads)


@bindable
class QuantileNetwork(Network):
    """QR-DQN's network, for `quantile_loss` and `cql_loss`.

    `heads` is (B, A, num_atoms), and holds the return's quantiles at the levels (i + 0.5) / num_atoms.
    `q_values` is their mean.
    """

    num_atoms: Atoms = 200

    def head(self, features: jax.Array) -> NetworkOutput:
        quantiles = self.per_action(features, self.num_atoms)
        return NetworkOutput(q_values=quantiles.mean(axis=-1), heads=quantiles)


@bindable
class CategoricalNetwork(Network):
    """C51's network, for `categorical_loss`. It predicts a distribution over `num_atoms` possible returns.

    Those returns are spaced evenly on [-vmax, vmax], and `extras` holds them, (num_atoms,). `heads` holds their
    logits, (B, A, num_atoms), and `q_values` the expected return.
    """

    num_atoms: Atoms = 51
    vmax: Positive = 10.0

    def head(self, features: jax.Array) -> NetworkOutput:
        logits = self.per_action(features, self.num_atoms)
        support = jnp.linspace(-self.vmax, self.vmax, self.num_atoms)
        return NetworkOutput(q_values=nn.softmax(logits) @ support, heads=logits, extras=support)


@bindable
class BCQNetwork(Network):
    """Discrete BCQ's network, for `bcq_loss`. It takes the best of the actions that are likely in the data.

    It gives `q_values` and the `logits` of a model of the data's policy, each (B, A). Its `scores` are the
    Q-values of the allowed actions, and minus infinity for the others.
    """

    threshold: Share = 0.3  # An action is allowed if its probability exceeds this share of the largest.

    dqn_init: ClassVar[bool] = True

    def head(self, features: jax.Array) -> NetworkOutput:
        q_values, logits = jnp.unstack(self.per_action(features, 2), axis=-1)
        return NetworkOutput(q_values, logits=logits, scores=constrain(q_values, logits, self.threshold))


def constrain(q_values: jax.Array, logits: jax.Array, threshold: float) -> jax.Array:
    """Returns the values of the actions that BCQ allows, and minus infinity for the others."""
    ratio = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    return jnp.where((ratio > threshold) | (ratio == 1), q_values, -jnp.inf)


@bindable
class BCNetwork(Network):
    """Behaviour cloning's network, for `bc_loss`. It takes the likeliest action, and has no Q-values.

    It gives the `logits` (B, A) of a model of the data's policy, which are also its `scores`.
    """

    dqn_init: ClassVar[bool] = True

    def head(self, features: jax.Array) -> NetworkOutput:
        logits = self.per_action(features, 1)[..., 0]
        return NetworkOutput(logits=logits, scores=logits)
