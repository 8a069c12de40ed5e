"""Guards against running code from a run folder, which may have come from anyone.

Each module that the run's config names is announced before it is imported. Code that may have come with the run needs
`--trust`. That is code inside its folder, and a module in the working directory unless it is known to be the user's.
"""

import contextlib
import importlib.abc
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from batch_rl.console.output import say
from batch_rl.errors import UserError
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import was_trained_in_place
from batch_rl.usercode.modules import import_module, is_library, locate, short_checksum

_READ_IT = "Read it, and pass --trust if you trust it. From Python, import it yourself first."


@dataclass(frozen=True)
class ImportGuard:
    """Keeps code in run folders, which may have come from someone else, from running unless the user trusts it."""

    folders: Sequence[Path]
    trust: bool = False

    def forbids(self, folder: Path) -> bool:
        """Returns whether code in this folder must not run."""
        # Each folder on the way is resolved by itself, since a link in the run may lead out of it.
        above = {place.resolve() for place in (folder, *folder.parents, *folder.resolve().parents)}
        return not self.trust and any(own.resolve() in above for own in self.folders)

    @contextlib.contextmanager
    def importing(self, modules: Iterable[str]) -> Iterator[None]:
        """Announces and imports the modules that the runs name.

        If any of them was not yet imported, the whole block runs under `guarded`.
        """
        new = [name for name in dict.fromkeys(modules) if name not in sys.modules]
        with self.guarded(new) if new else contextlib.nullcontext():
            for name in new:
                spec = locate(name)
                place = f" from {spec.origin}" if spec and spec.has_location else ""
                say(f"The run names the module {name}. Importing it{place}.", error=True)
            for name in new:
                import_module(name, "The run")
            yield

    @contextlib.contextmanager
    def guarded(self, modules: Sequence[str]) -> Iterator[None]:
        """Inside the block, code in the folders can be imported if it is trusted, and is refused if it is not.

        The working directory is searched too, if one of the `modules` that the runs name is there and may run.
        """
        with contextlib.ExitStack() as stack:
            if self.trust:
                stack.enter_context(importable(self.folders))
            else:
                sys.meta_path.insert(0, finder := _RefusingFinder(self))
                stack.callback(sys.meta_path.remove, finder)
            # An untrusted folder stays off the path, since helper processes inherit it and check nothing.
            here = {} if self.forbids(Path.cwd()) else _in_working_directory(modules)
            for name, file in here.items():
                if not (self.trust or name in sys.modules or _marker(file).exists() or self._trained_here()):
                    raise UserError(
                        f"The run names {file}, which may have come with it, and was not run. {_READ_IT}"
                    )
            stack.enter_context(importable([Path.cwd()] if here else []))
            yield

    def _trained_here(self) -> bool:
        """Whether the runs were trained in these very folders, which a copy or an unpacked archive never was."""
        runs = [run for run in map(RunFolder, self.folders) if run.manifest.exists()]
        return bool(runs) and all(map(was_trained_in_place, runs))


def _in_working_directory(modules: Iterable[str]) -> dict[str, Path]:
    """Returns the file of each of these modules that `import` would take from the working directory."""
    found: dict[str, Path] = {}
    here = Path.cwd().resolve()
    with importable([here]):
        for name in modules:
            top, spec = locate(name.partition(".")[0]), locate(name)
            places = (top.submodule_search_locations or [top.origin or ""]) if top else []
            if any(place and Path(place).absolute().parent.resolve() == here for place in places):
                found[name] = Path(spec.origin if spec and spec.origin else next(iter(places)))
    return {name: file for name, file in found.items() if not is_library(file)}


def remember_as_own(files: Iterable[str]) -> None:
    """Notes that the user's own config has imported these files, so that a run may name them wherever it moves."""
    for marker in (_marker(Path(file)) for file in files if not is_library(file)):
        with contextlib.suppress(OSError):  # A job's home may be read-only.
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _marker(file: Path) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "batch_rl", "own_code", short_checksum(os.fsencode(file.resolve())))


@contextlib.contextmanager
def importable(folders: Iterable[str | Path]) -> Iterator[None]:
    """Inside the block, `import` looks in these folders last."""
    with contextlib.ExitStack() as stack:
        for folder in map(str, folders):
            if folder not in sys.path:
                sys.path.append(folder)
                stack.callback(sys.path.remove, folder)
        yield


class _RefusingFinder(importlib.abc.MetaPathFinder):
    """Refuses to import code from untrusted folders. It sees every import, also those that other modules make."""

    def __init__(self, guard: ImportGuard):
        self._guard = guard

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        others = (finder for finder in sys.meta_path if not isinstance(finder, _RefusingFinder))
        spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in others)), None)
        if spec is None and path is None:  # It would be found with --trust, so say that and not "install it".
            spec = PathFinder.find_spec(fullname, list(map(os.fspath, self._guard.folders)))
        if not (spec and spec.origin and spec.has_location):
            return
        file = Path(os.path.abspath(spec.origin))
        if not is_library(file) and any(map(self._guard.forbids, (file.parent, file.resolve().parent))):
            raise UserError(f"{file} is code inside the run's folder, and was not run. {_READ_IT}")
