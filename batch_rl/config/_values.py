"""Checks a binding of one of batch_rl's parameters, and converts its value to that parameter's type."""

import collections.abc
import math
import re
import types
import typing
from typing import Any

from batch_rl.agents.parts import Range
from batch_rl.config._catalog import (
    all_names,
    configurable_names,
    our_name,
    own_configurables,
    parameters,
    selector_of,
)
from batch_rl.config._statements import CONSTANTS, Binding, Reference
from batch_rl.errors import UserError, suggest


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
    if not own_configurables([value.name]):
        hint = suggest(value.name, configurable_names())
        fix = hint or " Mark it with @gin.configurable, and import its module."
        raise binding.error(f"gin does not know {value!r}.{fix}")
    return value


def _converted(binding: Binding, annotation: Any) -> Any:
    value, words = binding.plain_value, ()
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):  # X, or None, a word or a function.
        annotation, other = typing.get_args(annotation)
        words = typing.get_args(other) if typing.get_origin(other) is typing.Literal else ()
        if typing.get_origin(other) is collections.abc.Callable and isinstance(value, Reference):
            return value
        if value is None and other is types.NoneType:
            return None
        if isinstance(value, str) and value.lower() in words:
            return value.lower()
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        for option in options if isinstance(value, str) else ():
            if value.lower().replace("prioritised", "prioritized") == option.lower():
                return option
        raise _wrong(binding, " or ".join(map(repr, options)))
    if origin is collections.abc.Callable:
        if isinstance(value, Reference):
            return value
        raise _wrong(binding, "a reference such as @my_function")
    if origin is collections.abc.Sequence:
        if isinstance(value, list | tuple):
            return tuple(_number(binding, entry, *options) for entry in value)
        raise _wrong(binding, "a list such as (128, 128)")
    if annotation in (int, float) or origin is typing.Annotated:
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
    kind, (low, high, wording) = typing.get_args(annotation) or (annotation, Range(0))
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
