"""A user's own modules and gin configurables, and the process-wide state that they need.

Gin keeps bindings in one global table. batch_rl's own settings never go there, but a user's configurables can read
theirs from nowhere else. So a config that has any borrows the table, and puts back what it found.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin

from batch_rl.agents.parts import PARTS
from batch_rl.config._catalog import SETTINGS, configurable_names, our_name, own_configurables, register_parts
from batch_rl.config._statements import Binding
from batch_rl.config.dopamine import COMMON_SELECTORS
from batch_rl.config.settings import Given
from batch_rl.envs.gym import id_modules
from batch_rl.errors import suggest
from batch_rl.usercode.blame import defined_at
from batch_rl.usercode.modules import Source, checksums, is_library, own_sources, short_checksum
from batch_rl.usercode.trust import ImportGuard, import_module, importable

_FLAX_FIELDS = ("name", "parent")  # Every Flax module has these.
_TURN = threading.RLock()  # Runs on different threads take turns. A run inside another's callback nests.


class OwnCode(NamedTuple):
    configurables: dict[str, Any]  # The user's functions and classes, by the names that the config uses.
    defaults: dict[str, Any]  # Those of their default arguments that can be written as bindings.
    bindings: list[Binding]  # The config's bindings of them, and one for each default that it leaves unbound.
    sources: dict[str, Source]
    checksums: dict[str, str]
    activated: Callable[[], contextlib.AbstractContextManager[None]]  # See `Config`.


def find_own_code(given: Given, referenced: Sequence[str], effective: Mapping[str, Any]) -> OwnCode:
    """`referenced` are the names that follow an `@`, and `effective` the values of batch_rl's own parameters."""
    selectors = [name for name in (*(b.selector for b in given.users), *referenced) if not our_name(name)]
    configurables = own_configurables(selectors)
    defaults = _defaults(configurables)
    bindings = [*given.users, *_unbound(defaults, given.users)]
    modules = [*given.imports, *id_modules(effective["Environment.gym_id"])]
    with _importable(modules, given.guard):
        sources = own_sources(modules)
    activated: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    if modules or selectors:
        activated = functools.partial(_bound_in_gin, effective, bindings, modules, given.guard)
    return OwnCode(configurables, defaults, bindings, sources, _checksums(sources, configurables), activated)


@contextlib.contextmanager
def _empty_gin() -> Iterator[None]:
    # Gin can clear its state, but has no public way to save it. These are the tables that it clears.
    tables = (gin.config._CONFIG, gin.config._OPERATIVE_CONFIG, gin.config._SINGLETONS, gin.config._IMPORTS)
    with _TURN, gin.config_scope(None):
        saved, locked = [table.copy() for table in tables], gin.config_is_locked()
        gin.clear_config()
        try:
            yield
        finally:
            for table, contents in zip(tables, saved, strict=True):
                table.clear()
                table.update(contents)
            gin.config._set_config_is_locked(locked)


def _importable(modules: Sequence[str], guard: ImportGuard | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the modules that a config names, and those that they import, can be imported.

    The user's own config may take them from the working directory.
    """
    return guard.guarded(modules) if guard else importable([Path.cwd()] if modules else [])


def run_imports(imports: Mapping[str, str], guard: ImportGuard | None) -> None:
    """Imports the modules that a config names. `imports` says where each is named."""
    if imports:
        with _empty_gin(), guard.importing(imports) if guard else importable([Path.cwd()]):
            for module, where in imports.items():
                import_module(module, where)


def read_so_far(bindings: Iterable[Binding]) -> set[str]:
    """Returns the names of the user's bindings that some call has taken, since `activated` was entered."""
    taken = {
        (selector, name) for (_, selector), values in gin.config._OPERATIVE_CONFIG.items() for name in values
    }
    return {
        binding.name
        for binding in bindings
        for selector in gin.config._REGISTRY.matching_selectors(binding.selector.rpartition("/")[2])
        if (selector, binding.parameter) in taken
    }


def _defaults(configurables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those default arguments of the user's configurables that can be written as gin bindings.

    A run records them, so that it can tell on resuming whether one has changed.
    """
    defaults = {}
    for selector, configurable in configurables.items():
        with contextlib.suppress(ValueError, TypeError):  # A built-in may have no signature.
            for name, parameter in inspect.signature(configurable).parameters.items():
                key = f"{selector.rpartition('/')[2]}.{name}"
                flax_own = name in _FLAX_FIELDS and hasattr(configurable, "apply")
                if not flax_own and _can_bind(key, parameter.default):
                    defaults[key] = parameter.default
    return defaults


def _unbound(defaults: Mapping[str, Any], users: Sequence[Binding]) -> list[Binding]:
    """Returns a binding for each of the `defaults` that the user has not bound, with or without a module prefix."""
    bound = {(b.owner, b.parameter) for b in users if "/" not in b.selector}
    bindings = [Binding(key, value, f"The default of {key}") for key, value in defaults.items()]
    by_short_name = {(binding.owner, binding.parameter): binding for binding in bindings}
    return [binding for short, binding in by_short_name.items() if short not in bound]


def _can_bind(key: str, value: Any) -> bool:
    """Whether gin reads the value back as it is, and lets the parameter be bound."""
    with _empty_gin(), contextlib.suppress(ValueError, SyntaxError, KeyError, TypeError):
        gin.parse_config(f"{key} = {value!r}")
        bound = gin.query_parameter(key)
        return type(bound) is type(value) and bound == value
    return False


def _checksums(sources: Mapping[str, Source], configurables: Mapping[str, Any]) -> dict[str, str]:
    """Returns a checksum for each of the user's modules, and each configurable that a script or notebook defines."""
    found = checksums(sources)
    for name, configurable in configurables.items():
        with contextlib.suppress(OSError, TypeError):  # Python's own prompt keeps no source.
            if configurable.__module__ not in sources and not is_library(inspect.getfile(configurable)):
                found[name] = short_checksum(inspect.getsource(configurable).encode())
    return found


@contextlib.contextmanager
def _bound_in_gin(
    ours: Mapping[str, Any], users: Sequence[Binding], imports: Sequence[str], guard: ImportGuard | None
) -> Iterator[None]:
    """Inside the block, gin holds the user's bindings and those of the shipped parts, and no others."""
    with _empty_gin(), _importable(imports, guard):
        register_parts()
        for key, value in ours.items():
            if (owner := key.partition(".")[0]) in PARTS and our_name(owner):
                gin.bind_parameter(f"batch_rl.{key}", value)
        for binding in users:
            _bind(binding)
        yield


def _bind(binding: Binding) -> None:
    selector = binding.selector
    if not (configurable := own_configurables([selector]).get(selector)):
        hint = suggest(binding.owner, [*SETTINGS, *COMMON_SELECTORS, *configurable_names()])
        fix = hint or " If it is yours, import its module in the gin file."
        raise binding.error(f"{binding.name} is not supported: nothing is called {selector}.{fix}")
    try:
        gin.parse_config(f"{binding.name} = {binding.value!r}")
    except (ValueError, KeyError, SyntaxError) as error:
        problem = str(error).splitlines()[0]
        if "doesn't have a parameter" in problem:
            known = [name for name in inspect.signature(configurable).parameters if name not in _FLAX_FIELDS]
            hint = suggest(binding.parameter, known) or f" It has: {', '.join(known) or 'none'}."
            problem = f"{selector}{defined_at(configurable)} has no parameter '{binding.parameter}'.{hint}"
        raise binding.error(problem) from None
