"""Checks of the arguments of public functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batch_rl.errors import UserError

Seed = int | Sequence[int] | np.random.Generator | None


def check_at_least(least: int, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, int | np.integer) or value < least:
            raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_positive(**values: Any) -> None:
    check_at_least(1, **values)


def check_gamma(gamma: Any) -> None:
    if isinstance(gamma, str | None) or not 0 <= gamma <= 1:
        raise UserError(f"gamma must be a number from 0 to 1, not {gamma!r}.")


def as_switch(name: str, value: Any, others: Sequence[str] = ()) -> bool:
    """Converts an on/off argument to a bool. Text is parsed, since `bool("false")` would be True.

    `others` are further valid choices, which the caller has already handled. They only appear in the error message.
    """
    if not isinstance(value, str):
        return bool(value)
    if value.lower() not in ("true", "false", "1", "0"):
        raise UserError(f"{name} must be {' or '.join(['True', 'False', *others])}, not {value!r}.")
    return value.lower() in ("true", "1")


def seeded(seed: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise UserError(f"seed must be a whole number of at least 0, not {seed!r}.") from None
