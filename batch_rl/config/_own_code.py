"""A user's own modules and gin configurables, and the process-wide state that they need.

Gin keeps bindings in one global table. batch_rl's own settings never go there, but a user's configurables can read
theirs from nowhere else. So a config that has any borrows the table, and puts back what it found.
"""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gin

from batch_rl.config._catalog import PARTS, SETTINGS
from batch_rl.config._statements import Binding, Import
from batch_rl.config.legacy import COMMON_SELECTORS
from batch_rl.errors import UserError, suggest

_TURN = threading.RLock()  # Runs on different threads take turns. A run inside another's callback nests.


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


@contextlib.contextmanager
def _working_directory_importable(wanted: bool) -> Iterator[None]:
    """Under `python -m` it already is, but not under `batch-rl`."""
    with contextlib.ExitStack() as stack:
        if wanted and (folder := os.getcwd()) not in sys.path:
            sys.path.append(folder)
            stack.callback(sys.path.remove, folder)
        yield


def run_imports(imports: Sequence[Import]) -> tuple[str, ...]:
    """Imports the modules that a config names. Returns their names, each once."""
    wanted = {statement.module: statement for statement in imports}
    for module, statement in wanted.items():
        try:
            with _empty_gin(), _working_directory_importable(True):
                importlib.import_module(module)
        except ImportError as error:
            raise UserError(
                f"{statement.where}: cannot import {module} ({error}). Install it, or put it on PYTHONPATH."
            ) from error
    return tuple(wanted)


@contextlib.contextmanager
def bound_in_gin(ours: Mapping[str, Any], users: Sequence[Binding], imports: Sequence[str]) -> Iterator[None]:
    """Inside the block, gin holds the user's bindings and those of the shipped parts, and no others."""
    with _empty_gin(), _working_directory_importable(bool(imports)):
        for key, value in ours.items():
            if key.partition(".")[0] in PARTS:
                gin.bind_parameter(f"batch_rl.{key}", value)
        for binding in users:
            _bind(binding)
        yield


def _bind(binding: Binding) -> None:
    try:
        gin.get_configurable(binding.selector)
    except (ValueError, KeyError):
        hint = suggest(binding.selector.rpartition(".")[2], [*SETTINGS, *PARTS, *COMMON_SELECTORS])
        raise binding.error(
            f"{binding.name} is not supported: nothing is called {binding.selector}."
            + (hint or " If it is yours, import its module in the gin file.")
        ) from None
    try:
        gin.parse_config(f"{binding.name} = {binding.value!r}")
    except (ValueError, KeyError, SyntaxError) as error:
        raise binding.error(str(error).splitlines()[0]) from None
