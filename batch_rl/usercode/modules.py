"""Finds the user's own Python modules without running them, and makes checksums and frozen copies of them.

A frozen copy is the modules' source as it was when jobs were launched. The jobs import that copy, so editing a file
does not change a job that is still waiting.
"""

import ast
import hashlib
import importlib.abc
import importlib.util
import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import msgspec

from batch_rl.errors import UserError
from batch_rl.storage.records import parse_record, to_fields

FROZEN_CODE = "BATCH_RL_FROZEN_CODE"  # Names a file that holds the text of `frozen_code`.
_PACKAGE = Path(__file__).resolve().parents[1]
_STANDARD = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")]
_INSTALLED = [Path(path).resolve() for path in (*site.getsitepackages(), site.getusersitepackages())]


class Source(msgspec.Struct, frozen=True):
    path: str
    text: str


# A notebook keeps running a module whose file has since been edited, so each is read once per import.
_read_before: dict[str, tuple[ModuleSpec, Source]] = {}
_loaded_with: dict[str, set[str]] = {}  # For each module, the modules that importing it loaded.


def import_module(name: str, asker: str) -> None:
    """Imports a module or raises UserError. The message begins with `asker`, which says who wanted the module.

    It records which other modules that loads, since import statements do not show those loaded with `importlib`.
    """
    before = set(sys.modules)
    try:
        importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:  # The last two: a name that no module can have.
        fix = "Install it, or put it on PYTHONPATH."
        raise UserError(f"{asker}: cannot import {name} ({error}). {fix}") from error
    _loaded_with.setdefault(name, set()).update(set(sys.modules) - before)


def is_library(path: str | Path) -> bool:
    """Returns whether a file belongs to Python, to batch_rl or to an installed package."""
    return any(map(Path(path).resolve().is_relative_to, (_PACKAGE, *_STANDARD, *_INSTALLED)))


def locate(name: str) -> ModuleSpec | None:
    """Finds a module as `import` would, but runs neither it nor the packages above it."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, child = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name) if name else None
    above = locate(parent)
    folders = list(above.submodule_search_locations or ()) if above else []
    return PathFinder.find_spec(child, folders) if folders else None


def own_sources(names: Iterable[str]) -> dict[str, Source]:
    """Returns the source of the named modules, and of the user's own modules that they import, at any depth."""
    named = set(names)
    found: dict[str, Source] = {}
    waiting, seen = [*named, *(other for name in named for other in _loaded_with.get(name, ()))], set()
    while waiting:
        if (name := waiting.pop()) in seen or name.partition(".")[0] in sys.stdlib_module_names:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        waiting.append(parent)
        spec = locate(name)
        if not spec or not (spec.origin or "").endswith(".py"):
            continue
        library = is_library(str(spec.origin))
        if (name in named or not library) and (source := _read(name, spec)):
            found[name] = source
            if not library:
                waiting += _imports(source.text, name if spec.submodule_search_locations else parent)
    return dict(sorted(found.items()))


def _read(name: str, spec: ModuleSpec) -> Source | None:
    if name not in _read_before or _read_before[name][0] is not spec:
        try:
            text = spec.loader.get_source(spec.name)  # type: ignore[union-attr]
        except (AttributeError, ImportError, SyntaxError, ValueError):
            return None
        _read_before[name] = spec, Source(str(spec.origin), text or "")
    return _read_before[name][1]


def _imports(text: str, package: str) -> Iterator[str]:
    """Yields every name in the import statements of `text` that may be a module, also inside functions."""
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            base = ".".join([*above, *filter(None, [node.module])])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def short_checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def checksums(sources: Mapping[str, Source]) -> dict[str, str]:
    """Returns a checksum for each top-level module or package. It does not depend on where the files are."""
    texts: dict[str, list[str]] = {}
    for name, source in sources.items():
        texts.setdefault(name.partition(".")[0], []).extend([name, source.text])
    return {name: short_checksum(json.dumps(parts).encode()) for name, parts in texts.items()}


def frozen_code(sources: Mapping[str, Source]) -> str:
    """Returns these modules' source as JSON, from which `use_frozen_code` imports them in a later process."""
    return json.dumps(to_fields(dict(sources)), indent=1)


def use_frozen_code() -> None:
    """In a launched job, makes `import` give the user's modules as they were at the launch."""
    if path := os.environ.get(FROZEN_CODE):
        try:
            sources = parse_record(Path(path).read_bytes(), dict[str, Source])
        except (OSError, ValueError) as error:
            raise UserError(f"The launch's copy of your code is gone ({error}). Launch again.") from error
        sys.meta_path.insert(0, _FrozenCode(sources))


class _FrozenCode(importlib.abc.MetaPathFinder, importlib.abc.InspectLoader):
    """Imports modules from a frozen copy. Each keeps its real `__file__`, so it still finds the files beside it."""

    def __init__(self, sources: Mapping[str, Source]):
        self._sources = sources

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if source := self._sources.get(fullname):
            return importlib.util.spec_from_file_location(fullname, source.path, loader=self)
        return None

    def is_package(self, fullname: str) -> bool:
        return Path(self._sources[fullname].path).stem == "__init__"

    def get_source(self, fullname: str) -> str:
        return self._sources[fullname].text

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_source(fullname), self._sources[fullname].path)


def same_batch_rl() -> dict[str, str]:
    """Returns environment variables that make a new Python process import this same copy of batch_rl.

    Without them, another batch_rl in that process's working directory would come first.
    """
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not any(map(_PACKAGE.is_relative_to, _INSTALLED)):
        paths.insert(0, str(_PACKAGE.parent))
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths)))}
