"""The old agent classes, and which of them a config chooses."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from batch_rl.config._presets import PRESETS, agent_spelling, bound_agent, check_agent_flag, family_of
from batch_rl.config._statements import Binding, Reference
from batch_rl.config.dopamine.names import AGENT_CLASS, AGENT_NAMES, FAMILIES, suits_run
from batch_rl.errors import UserError


@dataclass(frozen=True)
class OldAgent:
    """How the bindings of an old agent class are read."""

    name: str  # The agent here.
    networks: tuple[str, ...] = ()  # The old names of the network that it has here.
    renamed: dict[str, str] = field(default_factory=dict)  # Our names for its own parameters.
    defaults: dict[str, Any] = field(default_factory=dict)  # Where the old defaults differ from ours.
    online_defaults: dict[str, Any] = field(default_factory=dict)
    # The rest is for a *method*: an agent that has no preset here, and becomes a network and a loss.
    classes: tuple[str, ...] = ()  # Its own class, and then the base classes whose bindings reached it.
    old_names: tuple[str, ...] = ()  # What --agent_name and create_agent called it.
    note: str | None = None

    @property
    def is_method(self) -> bool:
        return bool(self.classes)

    def takes(self, binding: Binding, offline: bool) -> bool:
        """Whether the binding is of one of this agent's classes."""
        return binding.owner in self.classes if self.is_method else _family(binding, offline) == self.name


def _of(part: str, *parameters: str) -> dict[str, str]:
    return {parameter: f"{part}.{parameter}" for parameter in parameters}


_WITH_PRESETS = (
    OldAgent(
        "dqn",
        networks=("NatureDQNNetwork", "nature_dqn_network", "JAXDQNNetworkWithRepresentations"),
        renamed=_of("dqn_loss", "loss_type"),
    ),
    OldAgent(
        "quantile",
        networks=("QuantileNetwork",),
        renamed=_of("QuantileNetwork", "num_atoms")
        | _of("quantile_loss", "kappa")
        | _of("cql_loss", "minq_weight"),
        defaults={"Agent.target_update_period": 10_000, "Agent.epsilon_eval": 0.05},
        online_defaults={
            "Agent.replay_scheme": "prioritized",
            "Agent.min_replay_history": 50_000,
            "Agent.epsilon_train": 0.1,
            "Agent.epsilon_decay_period": 1_000_000,
        },
    ),
    OldAgent(
        "c51",
        networks=("RainbowNetwork", "rainbow_network"),
        renamed=_of("CategoricalNetwork", "num_atoms", "vmax"),
        online_defaults={"Agent.replay_scheme": "prioritized"},
    ),
    OldAgent(
        "multi_head_dqn",
        networks=("MultiHeadQNetwork",),
        renamed=_of("MultiHeadNetwork", "num_heads") | _of("multi_head_loss", "transform_strategy"),
        defaults={
            "MultiHeadNetwork.num_heads": 1,
            "Optimizer.name": "rmsprop",
            "Optimizer.learning_rate": 2.5e-4,
            "Optimizer.eps": 1e-5,
        },
    ),
)
_IQN = OldAgent(
    "iqn",
    networks=("ImplicitQuantileNetwork", "implicit_quantile_network"),
    renamed={
        "kappa": "iqn_loss.kappa",
        "num_tau_samples": "IQNNetwork.num_levels",
        "num_tau_prime_samples": "IQNNetwork.num_target_levels",
        "num_quantile_samples": "IQNNetwork.num_acting_levels",
        "quantile_embedding_dim": "IQNNetwork.embedding_size",
        "double_dqn": "Agent.double_q",
    },
    defaults={
        "Agent.network": Reference("IQNNetwork"),
        "Agent.loss": Reference("iqn_loss"),
        "IQNNetwork.num_levels": 32,
        "IQNNetwork.num_target_levels": 32,
    },
    classes=("JaxImplicitQuantileAgent",),
    old_names=("jax_implicit_quantile", "implicit_quantile"),
)
_TENSORFLOW_IQN = replace(
    _IQN,
    defaults={**_IQN.defaults, "Optimizer.learning_rate": 2.5e-4, "Optimizer.eps": 3.125e-4},
    classes=("ImplicitQuantileAgent", "RainbowAgent"),
)
_RAINBOW = OldAgent(
    "full_rainbow",
    networks=("FullRainbowNetwork",),
    renamed=_of("FullRainbowNetwork", "num_atoms", "vmax", "noisy", "dueling")
    | {"double_dqn": "Agent.double_q"},
    defaults={
        "Agent.network": Reference("FullRainbowNetwork"),
        "Agent.loss": Reference("categorical_loss"),
        "Agent.double_q": True,
        "Agent.replay_scheme": "prioritized",
    },
    classes=("JaxFullRainbowAgent", "JaxDQNAgent"),
    old_names=("jax_rainbow",),  # Some versions of its gin file say so.
)
_OFFLINE_RAINBOW = replace(
    _RAINBOW,
    networks=(*_RAINBOW.networks, "ParameterizedRainbowNetwork"),
    renamed={
        **_RAINBOW.renamed,
        "td_coefficient": "categorical_cql_loss.td_weight",
        "bc_coefficient": "categorical_cql_loss.minq_weight",
    },
    defaults={
        **_RAINBOW.defaults,
        "Agent.loss": Reference("categorical_cql_loss"),
        "Agent.replay_scheme": "uniform",
        "categorical_cql_loss.minq_weight": 0.0,
    },
    classes=("OfflineJaxRainbowAgent", *_RAINBOW.classes),
    note="The old offline Rainbow counted each update twice, and so synced its target twice as often as its file "
    "said. Here the file decides. To do as the old code did, halve target_update_period.",
)
_DR3 = OldAgent(
    "dr3",
    networks=("JAXDQNNetworkWithRepresentations",),
    renamed={"dr3_coefficient": "dr3_loss.dr3_weight", "cql_coefficient": "dr3_loss.minq_weight"},
    defaults={"Agent.loss": Reference("dr3_loss"), "dr3_loss.dr3_weight": 0.0},
    classes=("OfflineJaxDR3Agent", "OfflineJaxDQNAgent", "JaxDQNAgent"),
    old_names=("jax_dr3",),
)
_METHODS = (_IQN, _TENSORFLOW_IQN, _OFFLINE_RAINBOW, _RAINBOW, _DR3)  # A subclass comes before its base.


def imposed_settings(agent: OldAgent, noisy_online: bool) -> list[tuple[str, Any, str]]:
    """Returns the name, value and reason of each setting that the old class imposed, whatever its file said."""
    if agent in (_IQN, _TENSORFLOW_IQN):
        return [("Agent.replay_scheme", "uniform", "Dopamine's IQN never used priorities")]
    if agent is _OFFLINE_RAINBOW:
        return [("FullRainbowNetwork.noisy", False, "Dopamine's offline Rainbow never had noise")]
    if agent is _RAINBOW and noisy_online:
        reason = "with noisy layers, Dopamine trains with an epsilon of 0"
        return [("Agent.epsilon_schedule", "constant", reason), ("Agent.epsilon_train", 0.0, reason)]
    return []


def choose_agent(bindings: Sequence[Binding], flag: str | None, offline: bool) -> tuple[str, OldAgent]:
    """Returns the name of the run's agent, and the old agent whose bindings count."""
    label = bound_agent(bindings)
    if method := _bound_method(bindings, {name.lower() for name in (label, flag) if name}, offline):
        return label or method.name, method
    flag = flag and _our_agent(flag)
    if label and label not in PRESETS:  # "rainbow" is C51 only as an old name.
        label = _our_agent(label)
    name = label or _bound_family(bindings, flag, offline)
    check_agent_flag(flag, name)
    family = family_of(name)
    return name, next((agent for agent in _WITH_PRESETS if agent.name == family), OldAgent(family))


def ignored_requests(bindings: Sequence[Binding], flag: str | None, name: str, agent: OldAgent) -> list[str]:
    """Returns a note for each request for an agent that has lost to the bindings, which select `name`."""
    agreeing = {name, *map(_our_agent, (agent.name, *agent.old_names))}
    requests = {f"--agent_name={flag}": flag, "create_agent.agent_name": _requested(bindings)}
    return [
        f"{origin} is ignored: the other bindings select {name}. For {request}, pass its gin file."
        for origin, request in requests.items()
        if request and _our_agent(request) not in agreeing
    ]


def _bound_method(bindings: Sequence[Binding], asked: set[str], offline: bool) -> OldAgent | None:
    """Returns the method whose own class is bound, unless one of the names `asked` is another agent's.

    Any other name is only a label.
    """
    bound = {binding.owner for binding in bindings if suits_run(binding, offline)}
    of_methods = (name for method in _METHODS for name in (method.name, *method.old_names))
    agents = asked & {*PRESETS, *AGENT_NAMES, *of_methods}
    return next((m for m in _METHODS if m.classes[0] in bound and agents <= {m.name, *m.old_names}), None)


def _bound_family(bindings: Sequence[Binding], flag: str | None, offline: bool) -> str:
    """Returns the agent whose classes are bound. The flag chooses among several, and else `create_agent` does."""
    bound = {family for binding in bindings if (family := _family(binding, offline))}
    requested = _requested(bindings)
    if flag and (flag in bound or family_of(flag) in bound or not (bound or requested)):
        return flag
    if requested and (requested in bound or not bound):
        name = requested
    elif len(bound) > 1:
        raise UserError(
            f"The config binds several agents. Choose with --agent_name={'|'.join(sorted(bound))}."
        )
    else:
        name = bound.pop() if bound else "dqn"
    if flag and name != flag and name not in PRESETS:
        raise UserError(f"--agent_name={flag} contradicts the config, which selects {name}. Drop the flag.")
    return name


def _family(binding: Binding, offline: bool) -> str | None:
    """Returns our name for the agent whose class is bound, if this kind of run had that class."""
    match = AGENT_CLASS.fullmatch(binding.owner)
    return FAMILIES[match["kind"]] if match and suits_run(binding, offline) else None


def _requested(bindings: Sequence[Binding]) -> str | None:
    """Returns the agent that `create_agent.agent_name` asks for."""
    names = [b.plain_value for b in bindings if (b.owner, b.parameter) == ("create_agent", "agent_name")]
    return _our_agent(names[-1]) if names else None


def _our_agent(typed: Any) -> str:
    name = agent_spelling(typed)
    return AGENT_NAMES.get(name.lower(), name)
