"""Guards against running code from a run folder, which may have come from anyone.

Each module that the run's config names is announced before it is imported. Code that lies inside the folder runs only
with `--trust`.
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

from batch_rl.errors import UserError
from batch_rl.system.modules import import_and_record, is_library, locate
from batch_rl.system.output import say


@dataclass(frozen=True)
class Received:
    """Run folders that may have come from someone else, and whether the user trusts the code in them."""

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
        with self.guarded() if new else contextlib.nullcontext():
            for name in new:
                spec = locate(name)
                place = f" from {spec.origin}" if spec and spec.has_location else ""
                say(f"The run names the module {name}. Importing it{place}.", error=True)
            for name in new:
                import_module(name, "The run")
            yield

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Inside the block, code in the folders can be imported if it is trusted, and is refused if it is not."""
        with contextlib.ExitStack() as stack:
            if self.trust:
                stack.enter_context(importable(self.folders))
            else:
                sys.meta_path.insert(0, guard := _Guard(self))
                stack.callback(sys.meta_path.remove, guard)
            yield


@contextlib.contextmanager
def importable(folders: Iterable[str | Path]) -> Iterator[None]:
    """Inside the block, `import` looks in these folders last."""
    with contextlib.ExitStack() as stack:
        for folder in map(str, folders):
            if folder not in sys.path:
                sys.path.append(folder)
                stack.callback(sys.path.remove, folder)
        yield


def import_module(name: str, asker: str) -> None:
    """Imports a module or raises UserError. The message begins with `asker`, which says who wanted the module."""
    try:
        import_and_record(name)
    except (ImportError, TypeError, ValueError) as error:  # The last two: a name that no module can have.
        raise UserError(
            f"{asker}: cannot import {name} ({error}). Install it, or put it on PYTHONPATH."
        ) from error


class _Guard(importlib.abc.MetaPathFinder):
    """Refuses to import code from untrusted folders. It sees every import, also those that other modules make."""

    def __init__(self, received: Received):
        self._received = received

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Guard))
        spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in others)), None)
        if spec is None and path is None:  # It would be found with --trust, so say that and not "install it".
            spec = PathFinder.find_spec(fullname, list(map(os.fspath, self._received.folders)))
        if not (spec and spec.origin and spec.has_location):
            return
        file = Path(os.path.abspath(spec.origin))
        if not is_library(file) and any(map(self._received.forbids, (file.parent, file.resolve().parent))):
            raise UserError(
                f"{file} is code inside the run's folder, and was not run. Read it, and pass --trust if you "
                "trust it. From Python, import it yourself first."
            )
