"""What gin can name: the settings classes, the shipped parts, and the user's own configurables."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterable
from typing import Any

import gin

from batch_rl.agents import methods
from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.parts import PARTS
from batch_rl.agents.settings import Agent
from batch_rl.config.settings import Environment, OfflineData, Runner

# A module's parts enter PARTS as it is imported.
for _module in pkgutil.iter_modules(methods.__path__, f"{methods.__name__}."):
    importlib.import_module(_module.name)

SETTINGS: dict[str, Any] = {cls.__name__: cls for cls in (Runner, Environment, OfflineData, Agent, Optimizer)}
# Fields of Flax modules that batch_rl fills in.
_NOT_BINDABLE = ("name", "parent", "torso", "kernel_init", "dense")


@functools.cache
def parameters(owner: str) -> dict[str, inspect.Parameter]:
    """Returns the parameters of a settings class or a shipped part that a config can bind."""
    hidden = _NOT_BINDABLE if owner in PARTS else ("part_bindings",)
    return {
        parameter.name: parameter
        for parameter in inspect.signature({**SETTINGS, **PARTS}[owner]).parameters.values()
        if parameter.default is not parameter.empty and parameter.name not in hidden
    }


def defaults_of(*owners: str) -> dict[str, Any]:
    """Returns the default of each of these owners' parameters, by names such as "Agent.gamma"."""
    return {f"{owner}.{name}": p.default for owner in owners for name, p in parameters(owner).items()}


def all_names() -> list[str]:
    """Returns the name of every parameter that a config can bind, with the settings first."""
    return list(defaults_of(*SETTINGS, *PARTS))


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


def own_configurables(names: Iterable[str]) -> dict[str, Any]:
    """Returns the user's functions and classes behind these gin names. Unknown names are refused elsewhere."""
    found = {}
    for name in names:
        with contextlib.suppress(ValueError, KeyError):
            found[name] = inspect.unwrap(gin.get_configurable(name))
    return found


def configurable_names() -> list[str]:
    """Returns the short name of every part and every configurable that gin knows, to suggest one."""
    return [*PARTS, *(selector.rpartition(".")[2] for selector, _ in gin.config._REGISTRY.items())]


def register_parts() -> None:
    """Tells gin of the parts, so that users' configurables can take them as arguments. It does not wrap them."""
    for name, part in PARTS.items():
        if f"batch_rl.{name}" not in gin.config._REGISTRY and not _is_hidden(name):
            gin.register(name, module="batch_rl")(part)


def unregister_hidden_parts() -> None:
    """Makes gin forget each part whose name a user's configurable has too, since it would find the name ambiguous."""
    for name in filter(_is_hidden, PARTS):
        if f"batch_rl.{name}" in gin.config._REGISTRY:
            gin.config._REGISTRY.pop(f"batch_rl.{name}")
