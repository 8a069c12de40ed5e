"""What gin can name: the settings classes, the shipped networks and losses, and the agents made of them."""

import inspect
from typing import Any, NamedTuple

import gin

from batch_rl.agents import _losses, _networks
from batch_rl.agents._exploration import epsilon_greedy
from batch_rl.agents._settings import Agent, Optimizer
from batch_rl.experiment._gin_source import Reference
from batch_rl.experiment._settings import Environment, OfflineData, Runner

SETTINGS: dict[str, Any] = {cls.__name__: cls for cls in (Runner, Environment, OfflineData, Agent, Optimizer)}
PARTS: dict[str, Any] = {
    part.__name__: part
    for part in (
        _networks.DQNNetwork,
        _networks.MultiHeadNetwork,
        _networks.QuantileNetwork,
        _networks.CategoricalNetwork,
        _networks.BCQNetwork,
        _networks.BCNetwork,
        _losses.dqn_loss,
        _losses.multi_head_loss,
        _losses.quantile_loss,
        _losses.categorical_loss,
        _losses.cql_loss,
        _losses.bcq_loss,
        _losses.bc_loss,
        epsilon_greedy,
    )
}
# Registered, so that users' own configurables can take them as arguments. The originals stay unwrapped.
for _name, _part in PARTS.items():
    gin.register(_name, module="batch_rl")(_part)


def parameters(name: str) -> dict[str, inspect.Parameter]:
    """The bindable parameters of a settings class or a shipped part."""
    flax_fields = ("name", "parent") if name in PARTS else ()
    return {
        parameter.name: parameter
        for parameter in inspect.signature({**SETTINGS, **PARTS}[name]).parameters.values()
        if parameter.default is not parameter.empty and parameter.name not in flax_fields
    }


class Preset(NamedTuple):
    family: str  # The `--agent_name` that agrees with it, besides its own.
    bindings: dict[str, Any]  # Defaults that the config may override.


def _preset(family: str, network: str, loss: str, adam: tuple[float, float] | None, **more: Any) -> Preset:
    bindings = {"Agent.network": Reference(network), "Agent.loss": Reference(loss)}
    optimizer = (
        {"Optimizer.name": "adam", "Optimizer.learning_rate": adam[0], "Optimizer.eps": adam[1]}
        if adam
        else {}
    )
    return Preset(
        family, {**bindings, **optimizer, **{f"{loss}.{key}": value for key, value in more.items()}}
    )


_QUANTILE_ADAM = (5e-5, 3.125e-4)  # Learning rate and epsilon.
_DQN_ADAM = (6.25e-5, 1.5e-4)

PRESETS = {
    "dqn": _preset("dqn", "DQNNetwork", "dqn_loss", None),
    "c51": _preset("c51", "CategoricalNetwork", "categorical_loss", (2.5e-4, 3.125e-4)),
    "quantile": _preset("quantile", "QuantileNetwork", "quantile_loss", _QUANTILE_ADAM),
    "cql": _preset("quantile", "QuantileNetwork", "cql_loss", _QUANTILE_ADAM),
    "multi_head_dqn": _preset("multi_head_dqn", "MultiHeadNetwork", "multi_head_loss", _QUANTILE_ADAM),
    "rem": _preset(
        "multi_head_dqn",
        "MultiHeadNetwork",
        "multi_head_loss",
        _QUANTILE_ADAM,
        transform_strategy="STOCHASTIC",
    ),
    "bcq": _preset("bcq", "BCQNetwork", "bcq_loss", _DQN_ADAM),
    "bc": _preset("bc", "BCNetwork", "bc_loss", _DQN_ADAM),
    "random": Preset("random", {}),
}
# What an agent of the user's own starts from: any other name, with Agent.loss or Agent.network bound.
CUSTOM = _preset("dqn", "DQNNetwork", "dqn_loss", _DQN_ADAM)
