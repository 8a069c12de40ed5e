"""The Dopamine agents that have no `Agent.name` here, and become a network and a loss from `agents/methods`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from batch_rl.config._presets import PRESETS
from batch_rl.config._statements import Binding, Reference
from batch_rl.config._values import read_bare_word
from batch_rl.config.dopamine._names import AGENT_NAMES, short_selector


class Method(NamedTuple):
    name: str  # The run's label here.
    classes: tuple[str, ...]  # Its own class, and then the base classes whose bindings reached it.
    old_names: tuple[str, ...]  # What --agent_name and create_agent called it.
    networks: tuple[str, ...]  # The old names of the network that it has here.
    parts: dict[str, str]  # Our names for its parameters.
    defaults: dict[str, Any]  # Its parts, and the old defaults where they differ from ours.
    note: str | None = None


_IQN_PARTS = {
    "kappa": "iqn_loss.kappa",
    "num_tau_samples": "IQNNetwork.num_levels",
    "num_tau_prime_samples": "IQNNetwork.num_target_levels",
    "num_quantile_samples": "IQNNetwork.num_acting_levels",
    "quantile_embedding_dim": "IQNNetwork.embedding_size",
    "double_dqn": "Agent.double_q",
}
_IQN = Method(
    "iqn",
    ("JaxImplicitQuantileAgent",),
    ("jax_implicit_quantile", "implicit_quantile"),
    ("ImplicitQuantileNetwork", "implicit_quantile_network"),
    _IQN_PARTS,
    {
        "Agent.network": Reference("IQNNetwork"),
        "Agent.loss": Reference("iqn_loss"),
        "IQNNetwork.num_levels": 32,
        "IQNNetwork.num_target_levels": 32,
    },
)
_RAINBOW = Method(
    "full_rainbow",
    ("JaxFullRainbowAgent", "JaxDQNAgent"),
    ("jax_rainbow",),  # Some versions of its gin file say so.
    ("FullRainbowNetwork",),
    {
        **{name: f"FullRainbowNetwork.{name}" for name in ("num_atoms", "vmax", "noisy", "dueling")},
        "double_dqn": "Agent.double_q",
    },
    {
        "Agent.network": Reference("FullRainbowNetwork"),
        "Agent.loss": Reference("categorical_loss"),
        "Agent.double_q": True,
        "Agent.replay_scheme": "prioritized",
    },
)
# A subclass comes before its base.
_METHODS = (
    _IQN,
    _IQN._replace(
        classes=("ImplicitQuantileAgent", "RainbowAgent"),
        defaults={**_IQN.defaults, "Optimizer.learning_rate": 2.5e-4, "Optimizer.eps": 3.125e-4},
    ),
    _RAINBOW._replace(
        classes=("OfflineJaxRainbowAgent", *_RAINBOW.classes),
        networks=(*_RAINBOW.networks, "ParameterizedRainbowNetwork"),
        parts={
            **_RAINBOW.parts,
            "td_coefficient": "categorical_cql_loss.td_weight",
            "bc_coefficient": "categorical_cql_loss.minq_weight",
        },
        defaults={
            **_RAINBOW.defaults,
            "Agent.loss": Reference("categorical_cql_loss"),
            "Agent.replay_scheme": "uniform",
            "categorical_cql_loss.minq_weight": 0.0,
        },
        note="The old offline Rainbow counted each update twice, and so synced its target twice as often as its file "
        "said. Here the file decides. To do as the old code did, halve target_update_period.",
    ),
    _RAINBOW,
    Method(
        "dr3",
        ("OfflineJaxDR3Agent", "OfflineJaxDQNAgent", "JaxDQNAgent"),
        ("jax_dr3",),
        ("JAXDQNNetworkWithRepresentations",),
        {"dr3_coefficient": "dr3_loss.dr3_weight", "cql_coefficient": "dr3_loss.minq_weight"},
        {"Agent.loss": Reference("dr3_loss"), "dr3_loss.dr3_weight": 0.0},
    ),
)


def find_method(bindings: Sequence[Binding], asked: Iterable[str], offline: bool) -> Method | None:
    """Returns the method whose own class is bound, unless one of the names `asked` is another agent's.

    Any other name is only a label.
    """
    bound = set(map(short_selector, bindings))
    others = {
        *PRESETS,
        *AGENT_NAMES,
        *(name for method in _METHODS for name in (method.name, *method.old_names)),
    }
    named = others.intersection(name.lower() for name in asked)
    for method in _METHODS:
        own = method.classes[0]
        in_mode = offline or not own.startswith("Offline")
        if own in bound and in_mode and named <= {method.name, *method.old_names}:
            return method
    return None


def overruled(method: Method, translated: Sequence[Binding], offline: bool) -> list[tuple[str, Any, str]]:
    """Returns the name, value and reason of each setting that the old class imposed, whatever its file said."""
    values = {binding.name: read_bare_word(binding.value) for binding in translated}
    if method.name == "iqn":
        return [("Agent.replay_scheme", "uniform", "Dopamine's IQN never used priorities")]
    if method.classes[0] == "OfflineJaxRainbowAgent":
        return [("FullRainbowNetwork.noisy", False, "Dopamine's offline Rainbow never had noise")]
    if method.name == "full_rainbow" and values.get("FullRainbowNetwork.noisy", True) and not offline:
        reason = "with noisy layers, Dopamine trains with an epsilon of 0"
        return [("Agent.epsilon_schedule", "constant", reason), ("Agent.epsilon_train", 0.0, reason)]
    return []
