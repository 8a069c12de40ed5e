"""The one exception type for a user's mistakes, and helpers that word it."""

import difflib
import importlib
import re
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" if `word` looks like a slip for a choice, and otherwise nothing."""
    close = closest(word, choices)
    return f" Did you mean {close}?" if close else ""


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` misspells. A name with another word in it, such as `weight_decay`, misspells none."""
    by_lower = {choice.lower(): choice for choice in choices}
    typed = _words(word)
    for close in difflib.get_close_matches(word.lower(), by_lower, n=10):
        meant = _words(by_lower[close])
        if len(typed) == len(meant) and all(map(_is_slip, typed, meant)):
            return by_lower[close]
        # Words that ran together or came apart leave no words to compare.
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
