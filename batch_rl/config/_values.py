"""Checks each bound value against its parameter's type and range, and converts it to that type."""

import collections.abc
import math
import re
import types
import typing
from typing import Any

from batch_rl.config._statements import BareWord, Binding, Reference

_WORDS = {"true": True, "false": False, "none": None}
_SHARE = (0, 1)
_POSITIVE = (1e-300, math.inf)
_BELOW_ONE = (0, math.nextafter(1, 0))
_RANGE_WORDS = {_POSITIVE: "above 0", _BELOW_ONE: "at least 0 and below 1"}
# The inclusive range of each parameter. One that is not listed must be at least 0. The upper limits catch typing
# slips that would make a run hang.
_RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**32 - 1),
    "num_iterations": (1, 100_000),
    "max_steps_per_episode": (1, math.inf),
    "num_envs": (1, 1024),
    "num_eval_envs": (1, 1024),
    "policy_period": (1, math.inf),
    "frame_skip": (1, 255),
    "screen_size": (8, 512),
    "stack_size": (1, 64),
    "gamma": _SHARE,
    "update_horizon": (1, 1000),
    "first_update_horizon": (1, 1000),
    "horizon_decay_period": (1, math.inf),
    "update_period": (1, math.inf),
    "target_update_period": (1, math.inf),
    "epsilon_train": _SHARE,
    "epsilon_eval": _SHARE,
    "replay_capacity": (1, 10**9),
    "batch_size": (1, 65_536),
    "rollout_length": (1, 10_000),
    "rollout_epochs": (1, 100),
    "q_lambda": _SHARE,
    "learning_rate": _POSITIVE,
    "first_rate": _POSITIVE,
    "last_rate": _POSITIVE,
    "num_updates": (1, math.inf),
    "motion_gain": _POSITIVE,
    "max_grad_norm": _POSITIVE,
    "eps": _POSITIVE,
    "beta1": _BELOW_ONE,  # Adam divides by 1 - beta.
    "beta2": _BELOW_ONE,
    "decay": _SHARE,
    "num_heads": (1, 10_000),
    "num_atoms": (2, 10_000),
    "hidden_sizes": (1, 65_536),
    "vmax": _POSITIVE,
    "kappa": _POSITIVE,
    "threshold": _SHARE,
    "gap_weight": _SHARE,
    "offline_share": _SHARE,
    "peak_rate": _POSITIVE,
    "temperature": _POSITIVE,
    "width": (1, 64),
    "hidden_size": (1, 65_536),
    "ImpalaTorso.hidden_size": (0, 65_536),
    "max_shift": (0, 512),
    **dict.fromkeys(("num_levels", "num_target_levels", "num_acting_levels", "embedding_size"), (1, 10_000)),
}


def read_bare_word(value: Any) -> Any:
    """Reads an unquoted word: `true`, `false` and `none` in any case are Python's constants, and others are text.

    Any value that is not a `BareWord` is returned unchanged.
    """
    return _WORDS.get(value.text.lower(), value.text) if isinstance(value, BareWord) else value


def checked_value(binding: Binding, annotation: Any) -> Any:
    """Returns the binding's value as the type `annotation`, or raises a UserError that says what was expected."""
    value, words = read_bare_word(binding.value), ()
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
        for option in options:
            if (
                isinstance(value, str)
                and value.lower().replace("prioritised", "prioritized") == option.lower()
            ):
                return option
        raise _wrong(binding, " or ".join(map(repr, options)))
    if origin is collections.abc.Callable:
        if isinstance(value, Reference):
            return value
        raise _wrong(binding, "a reference such as @my_function")
    if origin is collections.abc.Sequence:
        if isinstance(value, list | tuple):
            return tuple(_number(binding, entry, int) for entry in value)
        raise _wrong(binding, "a list such as (128, 128)")
    if annotation in (int, float):
        return _number(binding, value, annotation)
    if annotation is bool and isinstance(value, str):
        value = _WORDS.get(value.lower(), value)
    if annotation is bool and type(value) is int and value in (0, 1):
        value = bool(value)
    if not isinstance(value, annotation):
        expected = "True or False" if annotation is bool else "text in quotes"
        raise _wrong(binding, " or ".join([expected, *map(repr, words)]))
    return value


def _number(binding: Binding, value: Any, kind: type) -> int | float:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){2,}|[1-9]\d{0,2},000|\d+", value):
        value = int(value.replace(",", ""))
    if type(value) not in (int, float) or not abs(value) < 2**63 or (kind is int and value != int(value)):
        raise _wrong(binding, "a whole number such as 1000" if kind is int else "a number such as 0.5")
    low, high = limits = _RANGES.get(binding.name) or _RANGES.get(binding.parameter, (0, math.inf))
    if not low <= value <= high:
        bounded = f"at least {low}" if high == math.inf else f"between {low} and {high:,}"
        raise _wrong(binding, _RANGE_WORDS.get(limits, bounded))
    return kind(value)


def _wrong(binding: Binding, expected: str) -> Exception:
    return binding.error(f"{binding.name} must be {expected}, not {repr(binding.value)[:60]}.")
