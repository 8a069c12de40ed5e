"""Shortens paths for reports and for W&B, which others read, so that they give away no user and no machine."""

import collections
import contextlib
import getpass
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath

_HOMES = ("home", "homes", "Users", "users")  # The folders in these are named after people.
GIN_STRING = re.compile(r"""(['"])(?:\\.|(?!\1).)*\1""")  # A string in a gin value.
# A URL, or a path from the root, a home or a parent folder. It may hold spaces, so it runs to the string's end.
_PATH = re.compile(r"(?<![\w./~-])(?:\w+://|~[\w.-]*/|\.\./|/(?=\S)).*(?=.$)")


def _own_names() -> set[str]:
    names = {os.path.basename(os.path.expanduser("~"))}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return names - {"", "~"}


def public_parts(path: str | PurePath) -> list[str]:
    """Returns the parts of a path that come after the user's own folder, or else all but the root.

    Where the user's name is only a piece of a folder's, as in `alice_runs`, it becomes "user".
    """
    names, pure = _own_names(), PurePath(path)
    parts = list(pure.parts[1:] if pure.anchor else pure.parts)
    private = [
        place
        for place, part in enumerate(parts)
        if part in names or part == ".." or part.startswith("~") or (place and parts[place - 1] in _HOMES)
    ]
    parts = parts[max(private, default=-1) + 1 :]
    for name in names:
        parts = [re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "user", part) for part in parts]
    return parts


def short_paths(paths: Iterable[str]) -> dict[str, str]:
    """Maps each path to its last public part, or to as many more as it takes to tell it from the others."""
    parts = {path: tuple(public_parts(path)) for path in paths}
    distinct = set(parts.values())
    ends = collections.Counter(own[start:] for own in distinct for start in range(len(own)))
    short = {}
    for path, own in parts.items():
        start = max((start for start in range(len(own)) if ends[own[start:]] == 1), default=0)
        short[path] = "/".join(own[start:]) or "~"
    return short


def paths_in(value: str) -> list[str]:
    """Returns the paths in the strings of a gin value, apart from those below the working directory."""
    return [path for string in GIN_STRING.finditer(value) for path in _PATH.findall(string[0])]


def with_short_paths(value: str, short: Mapping[str, str] | None = None) -> str:
    """Returns a gin value with its paths shortened, as in "'weights.npz'" for "'/home/alice/weights.npz'".

    `short` is the result of `short_paths` on the paths of several values, which then stay distinct.
    """
    names = short_paths(paths_in(value)) if short is None else short
    return GIN_STRING.sub(lambda string: _PATH.sub(lambda path: names[path[0]], string[0]), value)
