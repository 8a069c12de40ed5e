"""Tells one Python policy from another, as far as that can be known without running it.

A fingerprint has an entry for the policy's code, and for each number, array and network that the code can reach by
name. Text and flags are left out, since they more often name a device or a path than change what is played.
"""

import argparse
import contextlib
import functools
import inspect
import itertools
import numbers
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from batch_rl.usercode.modules import is_library, short_checksum

Fingerprint = dict[str, str]

_DEPTH = 4  # How many names deep it looks, as in agent.model.policy.
_NESTING = 8  # Of containers.
_MOST_ENTRIES = 64
_SAMPLED = 1024  # The most values that are read of one array or container.
_PYTHON = "Python {}.{}".format(*sys.version_info)  # Another version compiles the same source differently.


def fingerprint(policy: object) -> Fingerprint:
    """Returns a number or a checksum for each name, such as {"epsilon": "0.1", "network": "3f2a9c0d41be"}."""
    return dict(itertools.islice(_Search().entries(policy, "", _DEPTH), _MOST_ENTRIES))


def unchanged(before: Fingerprint, after: Fingerprint) -> Fingerprint:
    """Returns the entries that playing has left alone. The others are the policy's memory, such as a step count."""
    return dict(before.items() & after.items())


class _Search:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # By id. Keeping each alive keeps its id its own.
        self._words: set[object] = set()  # The names and strings in the code that it has met.

    def entries(self, value: Any, name: str, depth: int) -> Iterator[tuple[str, str]]:
        # Of a program's settings, only those that the policy names count. Another may be the number of steps.
        if isinstance(value, dict) and (named := self._words & value.keys()):
            value = {key: entry for key, entry in value.items() if key in named}
        if _is_number(value):
            yield name, str(value)
        elif values := list(itertools.islice(_values(value, _NESTING), _SAMPLED)):
            yield name or "weights", short_checksum(repr(values).encode())
        if id(value) in self._seen or not depth:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType) and _is_users(value):
            yield f"{name or 'its'} code in {_PYTHON}", short_checksum(repr(_instructions(value)).encode())
            for code in _nested(value.__code__):
                self._words.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        for key, member in self._members(value):
            yield from self.entries(member, ".".join(filter(None, (name, key))), depth - bool(key))

    def _members(self, value: Any) -> Iterator[tuple[str, Any]]:
        """Yields what a value leads to, by name. What it only wraps has no name of its own."""
        own = getattr(value, "__dict__", {})
        if isinstance(value, functools.partial):
            yield from [("", value.func), ("arguments", value.args), *value.keywords.items()]
        elif isinstance(value, MethodType):
            yield from [("", value.__func__), ("self", value.__self__)]
        elif isinstance(value, FunctionType) and _is_users(value):
            yield from _variables(value)
        elif inspect.ismodule(value) or inspect.isclass(value):
            return
        elif "__wrapped__" in own:  # As by torch.no_grad or jax.jit.
            yield "", own["__wrapped__"]
        elif _is_users(type(value)) or isinstance(value, argparse.Namespace | SimpleNamespace):
            for cls in filter(_is_users, type(value).__mro__):
                yield from ((k, m) for k, m in vars(cls).items() if k == "__call__" or not k.startswith("__"))
            yield from ((key, member) for key, member in own.items() if key in self._words)
        elif not _is_network(value) and (networks := list(_networks(value, _DEPTH))):
            # A library's object has clocks and counters that say nothing of the policy, so only its networks count.
            yield "networks", networks


def _is_network(value: object) -> bool:
    return hasattr(type(value), "state_dict")


def _networks(value: object, depth: int) -> Iterator[object]:
    if _is_network(value):
        yield value
    elif depth and not (inspect.ismodule(value) or inspect.isclass(value)):
        for member in getattr(value, "__dict__", {}).values():
            yield from _networks(member, depth - 1)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_users(owner: type | FunctionType) -> bool:
    # A decorator's wrapper claims the module of the function that it wraps, so its globals are asked.
    name = owner.__globals__.get("__name__", "") if isinstance(owner, FunctionType) else owner.__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or not (name in sys.builtin_module_names or (file and is_library(file)))


def _values(value: Any, depth: int) -> Iterator[object]:
    """Yields a sample of the numbers in an array, a PyTorch module, or a container of these."""
    if _is_number(value):
        yield float(value)
    elif isinstance(value, Mapping | list | tuple):
        entries = value.values() if isinstance(value, Mapping) else value
        for entry in itertools.islice(entries, _SAMPLED if depth else 0):
            yield from _values(entry, depth - 1)
    elif _is_network(value):
        yield from _values(value.state_dict(), depth)
    elif hasattr(type(value), "tolist") and hasattr(type(value), "reshape"):
        with contextlib.suppress(RuntimeError):  # It is sparse, has been freed, or is yet to be built.
            flat = value.reshape(-1)
            yield list(filter(_is_number, flat[:: len(flat) // _SAMPLED + 1].tolist()))


def _variables(function: FunctionType) -> list[tuple[str, Any]]:
    """Returns a function's default arguments, and the variables that it takes from around it."""
    code = function.__code__
    names = {name for inner in _nested(code) for name in inner.co_names}
    found = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return [*found.items(), *((parameter.name, parameter.default) for parameter in parameters)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(function: FunctionType) -> list[object]:
    """Returns what a function does, without its comments or its place in the file."""
    parts: list[object] = []
    for code in _nested(function.__code__):
        constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
        parts += [code.co_code, code.co_names]
        # The order of a set's strings differs from one process to the next.
        parts += [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
    return parts
