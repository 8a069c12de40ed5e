"""Expands gin's `%name` macros, before any binding is checked."""

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import gin

from batch_rl.config._catalog import PARTS, SETTINGS, parameters
from batch_rl.config._statements import FLAG, Binding, Macro
from batch_rl.errors import closest

_MAX_DEPTH = 100  # Of macros and brackets inside each other.
_MAX_VALUES = (
    200_000  # In all the bindings, once macros are expanded. Macros that use each other twice multiply.
)


def expand_macros(bindings: Sequence[Binding]) -> tuple[list[Binding], list[Binding]]:
    """Replaces each `%name` that is defined, and leaves any other to gin. Also returns the unused macros."""
    macros = {binding.name: binding.value for binding in bindings if not binding.parameter}
    used, count = set(), itertools.count(1)

    def expand(value: Any, binding: Binding, inside: tuple[str | None, ...] = ()) -> Any:
        """`inside` has an entry for each level around `value`: a macro's name, or None for brackets."""
        if len(inside) > _MAX_DEPTH:
            raise binding.error(
                f"{binding.name} nests macros or brackets deeper than the limit of {_MAX_DEPTH}."
            )
        if next(count) > _MAX_VALUES:
            raise binding.error(
                f"The macros in {binding.name} expand past the limit of {_MAX_VALUES:,} values."
            )
        if isinstance(value, Macro) and value.name in macros:
            if value.name in inside:
                raise binding.error(
                    f"The macros in {binding.name} refer to each other in a circle, from {value!r}."
                )
            used.add(value.name)
            return expand(macros[value.name], binding, (*inside, value.name))
        if isinstance(value, dict):
            return {key: expand(entry, binding, (*inside, None)) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(expand(entry, binding, (*inside, None)) for entry in value)
        return value

    expanded = [dataclasses.replace(b, value=expand(b.value, b)) for b in bindings if b.parameter]
    return expanded, [b for b in bindings if not b.parameter and b.name not in used]


def with_constant(binding: Binding) -> Binding:
    """Replaces a `%name` that an imported module has defined with `gin.constant`, if its value is a plain one."""
    if isinstance(binding.value, Macro):
        with contextlib.suppress(ValueError):
            value = gin.query_parameter(binding.value.name)
            if _is_literal(value):
                return dataclasses.replace(binding, value=value)
    return binding


def _is_literal(value: Any) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(repr(value)) == value
    return False


def unused_macro_note(macro: Binding) -> str:
    """Returns a note that a macro is never used.

    Raises UserError if it looks like a binding that lacks its class, such as `gamma = 0.9` for `Agent.gamma =
    0.9`.
    """
    owners = {name: owner for owner in (*PARTS, *SETTINGS) for name in parameters(owner)}
    close = f"{macro.name}_name" if f"{macro.name}_name" in owners else closest(macro.name, owners)
    if macro.name in owners or macro.where == FLAG:
        form = f"{owners[close]}.{close}" if close else "it as Class.parameter"
        raise macro.error(f"{macro.name} alone sets nothing. Write {form}.")
    return f"The macro {macro.name} is never used."
