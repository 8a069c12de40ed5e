"""The one exception type for a user's mistakes, and helpers that word it."""

import difflib
import importlib
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the closest choice, or nothing if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # This interpreter's pip finds batch_rl installed, from wherever it came, and adds only the extra.
        fix = shlex.join([sys.executable, "-m", "pip", "install", f"batch_rl[{extra}]"])
        raise UserError(f"This needs {module}, which did not import ({error}). To add it: {fix}") from error
