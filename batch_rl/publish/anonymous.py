"""Removes file paths from what is published, since they reveal the user's name and machine."""

import dataclasses
import re

from batch_rl.runs.short_paths import GIN_STRING
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.records import from_fields, to_fields

REMOVED = "a path, left out"

# A folder's name may have spaces, so a path is taken to reach to the end of its text or its quotes.
_ABSOLUTE = re.compile(r"""(?<![\w.)\]])(?:~\w*/|/(?=[\w.]))[^'"\n]*""")


def without_absolute_paths(text: str) -> str:
    return _ABSOLUTE.sub(REMOVED, text)


def anonymous_manifest(manifest: Manifest) -> Manifest:
    """Returns the manifest without paths. Checksums still identify any policy or data that the run used."""
    return dataclasses.replace(
        from_fields(_without_paths(to_fields(manifest)), Manifest),
        environment=manifest.environment,
        settings={name: _setting(name, value) for name, value in manifest.settings.items()},
    )


def _setting(name: str, value: str) -> str:
    if name == "Runner.behaviour_policy" and value != "None":
        return repr(REMOVED)
    return value if name == "Environment.gym_id" else GIN_STRING.sub(_unless_path, value)


def _unless_path(text: re.Match[str]) -> str:
    return repr(REMOVED) if re.search(r"[/\\~]", text[0]) else text[0]


def _without_paths(value: object) -> object:
    if isinstance(value, dict):
        return {key: REMOVED if key == "path" else _without_paths(entry) for key, entry in value.items()}
    if isinstance(value, tuple):
        return [_without_paths(entry) for entry in value]
    return without_absolute_paths(value) if isinstance(value, str) else value
