"""What gin can name: the settings classes, and the shipped networks, losses and other parts."""

import inspect
from typing import Any

import gin

from batch_rl.agents import losses, networks
from batch_rl.agents.augmentations import random_shift
from batch_rl.agents.exploration import epsilon_greedy
from batch_rl.agents.impala import ImpalaTorso
from batch_rl.agents.methods import dr3, iqn, munchausen, rainbow
from batch_rl.agents.nature import NatureTorso
from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.schedules import cosine_rate, falling_rate
from batch_rl.agents.settings import Agent
from batch_rl.config.settings import Environment, OfflineData, Runner

SETTINGS: dict[str, Any] = {cls.__name__: cls for cls in (Runner, Environment, OfflineData, Agent, Optimizer)}
# A *part* is a shipped network, torso, loss or other function that a config can name with `@`.
PARTS: dict[str, Any] = {
    part.__name__: part
    for part in (
        networks.DQNNetwork,
        networks.MultiHeadNetwork,
        networks.QuantileNetwork,
        networks.CategoricalNetwork,
        networks.BCQNetwork,
        networks.BCNetwork,
        losses.dqn_loss,
        losses.multi_head_loss,
        losses.quantile_loss,
        losses.categorical_loss,
        losses.cql_loss,
        losses.bcq_loss,
        losses.bc_loss,
        epsilon_greedy,
        NatureTorso,
        networks.DuelingNetwork,
        networks.PQNNetwork,
        losses.advantage_loss,
        losses.pqn_loss,
        falling_rate,
        cosine_rate,
        ImpalaTorso,
        random_shift,
        iqn.IQNNetwork,
        iqn.iqn_loss,
        rainbow.FullRainbowNetwork,
        rainbow.categorical_cql_loss,
        munchausen.munchausen_loss,
        dr3.dr3_loss,
    )
}
# The parts are registered with gin, so that users' own configurables can take them as arguments. Registering does
# not wrap the originals.
with gin.unlock_config():  # The program that calls `batch_rl.train` may have finalised a config of its own.
    for _name, _part in PARTS.items():
        gin.register(_name, module="batch_rl")(_part)

# Fields of Flax modules that batch_rl fills in.
_NOT_BINDABLE = ("name", "parent", "torso", "kernel_init", "dense")


def parameters(name: str) -> dict[str, inspect.Parameter]:
    """Returns the parameters of a settings class or a shipped part that a config can bind."""
    hidden = _NOT_BINDABLE if name in PARTS else ("part_bindings",)
    return {
        parameter.name: parameter
        for parameter in inspect.signature({**SETTINGS, **PARTS}[name]).parameters.values()
        if parameter.default is not parameter.empty and parameter.name not in hidden
    }


def our_name(selector: str) -> str | None:
    """Returns the short name of the settings class or shipped part that a gin selector means, or else None.

    A user's configurable hides a part of the same name, which `batch_rl.NAME` then still means.
    """
    name = selector.removeprefix("batch_rl.")
    if name in PARTS and name == selector and _is_hidden(name):
        return None
    return name if name in SETTINGS or name in PARTS else None


def selector_of(name: str) -> str:
    """The inverse of `our_name`. It also takes a name with a parameter, such as "cql_loss.minq_weight"."""
    owner = name.partition(".")[0]
    return f"batch_rl.{name}" if owner in PARTS and _is_hidden(owner) else name


def _is_hidden(name: str) -> bool:
    # Dopamine has a QuantileNetwork too, which could not run here and so cannot be what is meant.
    matches = gin.config._REGISTRY.matching_selectors(name)
    return any(not selector.startswith(("batch_rl.", "dopamine.")) for selector in matches)


def unregister_hidden_parts() -> None:
    """Makes gin forget each part whose name a user's configurable has too, since it would find the name ambiguous."""
    for name in filter(_is_hidden, PARTS):
        if f"batch_rl.{name}" in gin.config._REGISTRY:
            gin.config._REGISTRY.pop(f"batch_rl.{name}")
