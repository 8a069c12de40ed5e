"""What a config can name, and the values that it can bind.

The names are those of the settings classes, the shipped parts, and the user's own configurables.
"""

import contextlib
import functools
import importlib
import inspect
import math
import pkgutil
import re
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import gin

from batch_rl.agents import methods
from batch_rl.agents.optimizer import Optimizer
from batch_rl.agents.parts import PARTS, Range
from batch_rl.agents.settings import Agent
from batch_rl.config._statements import CONSTANTS, Binding, Reference
from batch_rl.config.settings import Environment, OfflineData, Runner
from batch_rl.errors import UserError, suggest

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


def own_configurable(name: str) -> Any:
    """Returns the user's function or class behind a gin name, or None if gin knows no such name."""
    with contextlib.suppress(ValueError, KeyError):
        return inspect.unwrap(gin.get_configurable(name))
    return None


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


def checked_value(binding: Binding) -> Any:
    """Returns the value of a binding such as "Agent.gamma", or raises a UserError that says what was expected."""
    known = parameters(binding.selector)
    if binding.parameter not in known:
        elsewhere = [name for name in all_names() if name.endswith(f".{binding.parameter}")]
        hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(binding.name, all_names())
        hint = hint or f" It has: {', '.join(known) or 'none'}."
        raise binding.error(f"{binding.selector} has no parameter '{binding.parameter}'.{hint}")
    value = _converted(binding, known[binding.parameter].annotation)
    if not isinstance(value, Reference):
        return value
    if ours := our_name(value.name):
        return Reference(selector_of(ours))  # `@dqn_loss()` can only mean `@dqn_loss`.
    if not own_configurable(value.name):
        hint = suggest(value.name, configurable_names())
        fix = hint or " Mark it with @gin.configurable, and import its module."
        raise binding.error(f"gin does not know {value!r}.{fix}")
    return value


def _converted(binding: Binding, annotation: Any) -> Any:
    value, words = binding.plain_value, ()
    if get_origin(annotation) in (UnionType, Union):  # X, or None, a word or a function.
        annotation, other = get_args(annotation)
        words = get_args(other) if get_origin(other) is Literal else ()
        if get_origin(other) is Callable and isinstance(value, Reference):
            return value
        if value is None and other is NoneType:
            return None
        if isinstance(value, str) and value.lower() in words:
            return value.lower()
    origin, options = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        for option in options if isinstance(value, str) else ():
            if value.lower().replace("prioritised", "prioritized") == option.lower():
                return option
        raise _wrong(binding, " or ".join(map(repr, options)))
    if origin is Callable:
        if isinstance(value, Reference):
            return value
        raise _wrong(binding, "a reference such as @my_function")
    if origin is Sequence:
        if isinstance(value, list | tuple):
            return tuple(_number(binding, entry, *options) for entry in value)
        raise _wrong(binding, "a list such as (128, 128)")
    if annotation in (int, float) or origin is Annotated:
        return _number(binding, value, annotation)
    if annotation is bool and isinstance(value, str):
        value = CONSTANTS.get(value.lower(), value)
    if annotation is bool and type(value) is int and value in (0, 1):
        value = bool(value)
    if not isinstance(value, annotation):
        expected = "True or False" if annotation is bool else "text in quotes"
        raise _wrong(binding, " or ".join([expected, *map(repr, words)]))
    return value


def _number(binding: Binding, value: Any, annotation: Any) -> int | float:
    kind, (low, high, wording) = get_args(annotation) or (annotation, Range(0))
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){2,}|[1-9]\d{0,2},000|\d+", value):
        value = int(value.replace(",", ""))
    if type(value) not in (int, float) or not abs(value) < 2**63 or (kind is int and value != int(value)):
        raise _wrong(binding, "a whole number such as 1000" if kind is int else "a number such as 0.5")
    if not low <= value <= high:
        bounded = f"at least {low}" if high == math.inf else f"between {low} and {high:,}"
        raise _wrong(binding, wording or bounded)
    return kind(value)


def _wrong(binding: Binding, expected: str) -> UserError:
    return binding.error(f"{binding.name} must be {expected}, not {repr(binding.value)[:60]}.")
