"""A user's own modules and gin configurables, and the process-wide state that they need.

Gin keeps bindings in one global table. batch_rl does not read its own settings there, but a user's configurables can
read theirs from nowhere else. So a config that has any borrows the table, and puts back what it found.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from batch_rl.agents.parts import PARTS
from batch_rl.config._catalog import SETTINGS, configurable_names, our_name, own_configurable, register_parts
from batch_rl.config._statements import Binding
from batch_rl.config.dopamine.names import COMMON_SELECTORS
from batch_rl.config.settings import Given
from batch_rl.envs.gym import id_modules
from batch_rl.errors import suggest
from batch_rl.usercode.blame import defined_at, first_line
from batch_rl.usercode.modules import checksums, import_module, is_library, own_sources, short_checksum
from batch_rl.usercode.trust import ImportGuard, importable

_FLAX_FIELDS = ("name", "parent")  # Every Flax module has these.
_TURN = threading.RLock()  # Runs on different threads take turns. A run inside another's callback nests.


class OwnCode:
    """The user's modules and configurables that one config names.

    Attributes:
        configurables: the user's functions and classes, by the names that the config uses.
        defaults: those of their default arguments that can be written as bindings.
        bindings: the config's bindings of them, and one for each default that it leaves unbound.
        sources: the source of the modules, and of those of the user's that they import.
    """

    def __init__(self, given: Given, referenced: Sequence[str], effective: Mapping[str, Any]):
        """`referenced` are the names that follow an `@`, and `effective` the values of batch_rl's own parameters."""
        self._effective, self._guard = effective, given.guard
        self._modules = [*given.imports, *id_modules(effective["Environment.gym_id"])]
        selectors = [*(binding.selector for binding in given.users), *referenced]
        self._names = [name for name in selectors if not our_name(name)]
        self.configurables = {name: found for name in self._names if (found := own_configurable(name))}
        self.defaults = _defaults(self.configurables)
        self.bindings = [*given.users, *_unbound(self.defaults, given.users)]
        with self._importable():
            self.sources = own_sources(self._modules)

    def _importable(self) -> contextlib.AbstractContextManager[None]:
        """The context in which the modules can be imported. The user's own config may use the working directory."""
        if self._guard:
            return self._guard.guarded(self._modules)
        return importable([Path.cwd()] if self._modules else [])

    def checksums(self) -> dict[str, str]:
        """Returns a checksum for each module, and for each configurable that a script or notebook defines."""
        found = checksums(self.sources)
        for name, configurable in self.configurables.items():
            with contextlib.suppress(OSError, TypeError):  # Python's own prompt keeps no source.
                is_own = not is_library(inspect.getfile(configurable))
                if is_own and configurable.__module__ not in self.sources:
                    found[name] = short_checksum(inspect.getsource(configurable).encode())
        return found

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Inside the block, gin holds the user's bindings and those of the shipped parts, and no others."""
        if not (self._modules or self._names):
            yield
            return
        with _empty_gin(), self._importable():
            register_parts()
            for key, value in self._effective.items():
                if (owner := key.partition(".")[0]) in PARTS and our_name(owner):
                    gin.bind_parameter(f"batch_rl.{key}", value)
            for binding in self.bindings:
                _bind(binding)
            yield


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


def run_imports(imports: Mapping[str, str], guard: ImportGuard | None) -> None:
    """Imports the modules that a config names. `imports` says where each is named."""
    if imports:
        with _empty_gin(), guard.importing(imports) if guard else importable([Path.cwd()]):
            for module, where in imports.items():
                import_module(module, where)


def read_so_far(bindings: Iterable[Binding]) -> set[str]:
    """Returns the names of the user's bindings that some call has taken, since `activated` was entered."""
    operative = gin.config._OPERATIVE_CONFIG
    taken = {(selector, name) for (_, selector), values in operative.items() for name in values}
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


def _bind(binding: Binding) -> None:
    selector = binding.selector
    if not (configurable := own_configurable(selector)):
        hint = suggest(binding.owner, [*SETTINGS, *COMMON_SELECTORS, *configurable_names()])
        fix = hint or " If it is yours, import its module in the gin file."
        raise binding.error(f"{binding.name} is not supported: nothing is called {selector}.{fix}")
    try:
        gin.parse_config(f"{binding.name} = {binding.value!r}")
    except (ValueError, KeyError, SyntaxError) as error:
        problem = first_line(error)
        if "doesn't have a parameter" in problem:
            known = [name for name in inspect.signature(configurable).parameters if name not in _FLAX_FIELDS]
            hint = suggest(binding.parameter, known) or f" It has: {', '.join(known) or 'none'}."
            problem = f"{selector}{defined_at(configurable)} has no parameter '{binding.parameter}'.{hint}"
        raise binding.error(problem) from None
