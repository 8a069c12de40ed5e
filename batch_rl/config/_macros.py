"""Expands gin's `%name` macros, before any binding is checked."""

import ast
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import gin

from batch_rl.config._catalog import all_names
from batch_rl.config._statements import FLAG, Binding, Macro
from batch_rl.errors import closest

_MAX_DEPTH = 100  # Of macros and brackets inside each other.
# In all the bindings, once macros are expanded. Macros that use each other twice multiply.
_MAX_VALUES = 200_000


def expand_macros(bindings: Sequence[Binding]) -> tuple[list[Binding], list[Binding]]:
    """Replaces each `%name` that is defined, and leaves any other to gin. Also returns the unused macros."""
    macros = {binding.name: binding.value for binding in bindings if not binding.selector}
    used, count = set(), itertools.count(1)

    def expand(value: Any, binding: Binding, inside: tuple[str | None, ...] = ()) -> Any:
        """`inside` has an entry for each level around `value`: a macro's name, or None for brackets."""
        name = binding.name
        if len(inside) > _MAX_DEPTH:
            raise binding.error(f"{name} nests macros or brackets deeper than the limit of {_MAX_DEPTH}.")
        if next(count) > _MAX_VALUES:
            raise binding.error(f"The macros in {name} expand past the limit of {_MAX_VALUES:,} values.")
        if isinstance(value, Macro) and value.name in macros:
            if value.name in inside:
                raise binding.error(f"The macros in {name} refer to each other in a circle, from {value!r}.")
            used.add(value.name)
            return expand(macros[value.name], binding, (*inside, value.name))
        if isinstance(value, dict):
            return {key: expand(entry, binding, (*inside, None)) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(expand(entry, binding, (*inside, None)) for entry in value)
        return value

    expanded = [b.rewritten(b.name, expand(b.value, b)) for b in bindings if b.selector]
    return expanded, [b for b in bindings if not b.selector and b.name not in used]


def with_constant(binding: Binding) -> Binding:
    """Replaces a `%name` that an imported module has defined with `gin.constant`, if its value is a plain one."""
    if isinstance(binding.value, Macro):
        with contextlib.suppress(ValueError, SyntaxError):
            value = gin.query_parameter(binding.value.name)
            if ast.literal_eval(repr(value)) == value:
                return binding.rewritten(binding.name, value)
    return binding


def unused_macro_note(macro: Binding) -> str:
    """Returns a note that a macro is never used.

    Raises UserError if it looks like a binding that lacks its class, such as `gamma = 0.9`.
    """
    names = {name.partition(".")[2]: name for name in reversed(all_names())}
    close = f"{macro.name}_name" if f"{macro.name}_name" in names else closest(macro.name, names)
    if macro.name in names or macro.where == FLAG:
        form = names[close] if close else "it as Class.parameter"
        raise macro.error(f"{macro.name} alone sets nothing. Write {form}.")
    return f"The macro {macro.name} is never used."
