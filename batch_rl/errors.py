"""The one exception type for a user's mistakes, and helpers that word it."""

import difflib
import importlib
import re
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """A mistake that the user can mend, such as a bad argument or a damaged file.

    The message names the cause and the fix. The commands print it without a traceback, and exit with status 1.

    Example:
        try:
            data = batch_rl.open_dataset("data/Pong")
        except batch_rl.UserError as error:
            print(error)
    """


class Crash(UserError):
    """A failure that another try may not meet, such as a killed worker. The launcher resumes a job after one."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" if `word` looks like a misspelling of a choice, and otherwise ""."""
    close = closest(word, choices)
    return f" Did you mean {close}?" if close else ""


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` is a misspelling of, or None.

    Names are compared word by word, so `weight_decay` is not taken for a misspelling of `epsilon_decay`.
    """
    by_lower = {choice.lower(): choice for choice in choices}
    typed = _words(word)
    for close in difflib.get_close_matches(word.lower(), by_lower, n=10):
        meant = _words(by_lower[close])
        if len(typed) == len(meant) and all(map(_is_slip, typed, meant)):
            return by_lower[close]
        # A missing or extra underscore changes the number of words, so also compare the names joined up.
        if _is_slip("".join(typed), "".join(meant), likeness=0.93):
            return by_lower[close]
    return None


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+", name.lower())


def _is_slip(typed: str, meant: str, likeness: float = 0.75) -> bool:
    one_letter = len(typed) == len(meant) > 2 and sum(map(str.__ne__, typed, meant)) == 1
    swapped = sorted(typed) == sorted(meant)
    return one_letter or swapped or difflib.SequenceMatcher(None, typed, meant).ratio() >= likeness


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # This interpreter's pip finds batch_rl installed, from wherever it came, and adds only the extra.
        fix = shlex.join([sys.executable, "-m", "pip", "install", f"batch_rl[{extra}]"])
        raise UserError(f"This needs {module}, which did not import ({error}). To add it: {fix}") from error
