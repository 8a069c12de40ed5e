"""What gin can name: the settings classes, the shipped networks and losses, and the agents made of them."""

import inspect
import sys
from collections.abc import Container
from typing import Any, NamedTuple

import gin

from batch_rl.agents import losses, networks
from batch_rl.agents.augmentations import random_shift
from batch_rl.agents.exploration import epsilon_greedy
from batch_rl.agents.impala import ImpalaTorso
from batch_rl.agents.methods import dr3, iqn, munchausen, rainbow
from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.schedules import cosine_rate, falling_rate
from batch_rl.agents.settings import Agent
from batch_rl.config._statements import Reference
from batch_rl.config._values import read_bare_word
from batch_rl.config.settings import Environment, OfflineData, Runner
from batch_rl.errors import UserError, suggest
from batch_rl.kernels.torso import NatureTorso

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
    )
}
# These parts are registered with gin, so that users' own configurables can take them as arguments. Registering
# does not wrap the originals.
with gin.unlock_config():  # The program that calls `batch_rl.train` may have finalised a config of its own.
    for _name, _part in PARTS.items():
        gin.register(_name, module="batch_rl")(_part)
# These parts are not registered. A user's module may register the same name, which gin would then find ambiguous.
UNREGISTERED = {
    part.__name__: part
    for part in (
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
PARTS |= UNREGISTERED

# Fields of Flax modules that batch_rl fills in.
_NOT_BINDABLE = ("name", "parent", "torso", "kernel_init", "dense")


def parameters(name: str) -> dict[str, inspect.Parameter]:
    """Returns the parameters of a settings class or a shipped part that a config can bind."""
    hidden = _NOT_BINDABLE if name in PARTS else ()
    return {
        parameter.name: parameter
        for parameter in inspect.signature({**SETTINGS, **PARTS}[name]).parameters.values()
        if parameter.default is not parameter.empty and parameter.name not in hidden
    }


def our_name(selector: str) -> str | None:
    """Returns the short name of the settings class or shipped part that a gin selector means, or else None.

    A user's configurable hides an unregistered part of the same name. A clash with a registered part is an
    error.
    """
    name = selector.removeprefix("batch_rl.")
    # Dopamine has a QuantileNetwork too, which could not run here and so cannot be what is meant.
    if name in PARTS and name == selector and not hasattr(sys.modules.get("dopamine.jax.networks"), name):
        try:
            gin.get_configurable(name)
        except KeyError:
            raise UserError(
                f"Both batch_rl and an imported module define {name}. Rename yours, or put its module's name "
                f"before it and write batch_rl.{name} for ours."
            ) from None
        except ValueError:  # Gin does not know it.
            return name
        if name in UNREGISTERED:
            return None
    return name if name in SETTINGS or name in PARTS else None


class Preset(NamedTuple):
    """The defaults that an `Agent.name` selects."""

    family: str  # A second `--agent_name` that is accepted for this agent, such as "quantile" for "cql".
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
    "pqn": _preset("dqn", "PQNNetwork", "pqn_loss", (2.5e-4, 1e-8)),
    "random": Preset("random", {}),
}
PRESETS["pqn"].bindings.update(
    {
        "Agent.replay_scheme": "rollout",
        "Agent.batch_size": 128,
        "Agent.min_replay_history": 0,
        "Optimizer.name": "radam",
        "Optimizer.max_grad_norm": 10.0,
    }
)
# BCQ's paper syncs its target every 8,000 updates, which is 32,000 steps.
PRESETS["bcq"].bindings["Agent.target_update_period"] = 32_000
# For each agent, the `Agent` defaults that differ in an earlier release. A run that began with one keeps it.
CORRECTED = {"bcq": {"target_update_period": 8_000}}
# The defaults for an agent of the user's own, whose name is not in PRESETS.
CUSTOM = _preset("dqn", "DQNNetwork", "dqn_loss", _DQN_ADAM)
_METHOD_CONFIGS = {  # Agents that have a gin file in configs/ and no preset, with that file's name.
    "iqn": "iqn",
    "full_rainbow": "full_rainbow",
    "munchausen": "munchausen",
    "dr3": "offline/dr3",
}


def preset_for(name: str, bound: Container[str]) -> Preset:
    """Returns the defaults for the agent `name`, given the parameters that the config has `bound`.

    An agent called "pqn" that binds its own network, loss or exploration counts as the user's own, because
    configs for version 0.1 may use that name for one.
    """
    own = name == "pqn" and any(f"Agent.{part}" in bound for part in ("network", "loss", "exploration"))
    return CUSTOM if own else PRESETS.get(name, CUSTOM)


def check_name(name: str, bound: Container[str]) -> list[str]:
    """Refuses a name without a preset if the config binds no part, or if it names a method that needs a gin file.

    Returns a note if the agent gets DQN's network and loss, but its name resembles a shipped agent's.
    """
    if name in PRESETS or "Agent.network" in bound or "Agent.loss" in bound:
        return []
    if (config := _METHOD_CONFIGS.get(name.lower())) and "Agent.exploration" not in bound:
        raise UserError(
            f"The agent {name} is a gin file, and not only a name. Pass --gin_files=configs/{config}.gin."
        )
    hint = suggest(name, [*PRESETS, *_METHOD_CONFIGS])
    if not any(
        part in bound for part in ("Agent.torso", "Agent.exploration", "Agent.augment", "Optimizer.factory")
    ):
        raise UserError(
            f"Unknown agent '{name}'.{hint} Use one of {', '.join(PRESETS)}, pass a config such as configs/iqn.gin, "
            "or bind Agent.loss, Agent.torso or Agent.network for an agent of your own."
        )
    return [f"The agent '{name}' has DQN's network and loss.{hint}"] * bool(hint)


def agent_spelling(typed: Any) -> str:
    """Returns a shipped agent's name in lower case, and any other name as it was typed."""
    text = str(read_bare_word(typed))
    return text.lower() if text.lower() in PRESETS else text


def check_agent_flag(flag: str | None, name: str) -> None:
    """Refuses an `--agent_name` that is neither the config's agent nor that agent's family."""
    if flag and flag not in (name, PRESETS.get(name, CUSTOM).family):
        raise UserError(
            f"--agent_name={flag} contradicts the config, which selects {name}.{suggest(flag, [name])} "
            "Drop the flag, or pass that agent's gin file."
        )
