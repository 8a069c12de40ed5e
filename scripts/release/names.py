"""Finds the calls and command lines that worked with a release and no longer would. probe.py gives the facts."""

from collections.abc import Iterator
from typing import Any

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# What has changed on purpose since version 0.2.0.
_ALLOWED = {
    # None means the same, unless the game's id or the folder's name says otherwise.
    "batch_rl.atari_environment: the default of frame_skip was 4, and is None",
    "batch_rl.collect: the default of seed was 0, and is None",
    "batch_rl collect --seed: its default was 0, and is None",
    "batch_rl evaluate --seed: its default was 0, and is None",
    # The changelog has the upgrade step for these.
    *(
        f"batch_rl.{batch}: raw_reward is new and has no default"
        for batch in ("SequenceBatch", "GameSequenceBatch")
    ),
    *(
        f"batch_rl.agents.LossInputs: {field} no longer has a default"
        for field in ("state", "next_state", "target", "apply", "apply_target")
    ),
}


def broken_calls(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    problems = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        if old[name] is not None:
            problems += [f"{name}: {problem}" for problem in _broken_parameters(old[name], new[name] or [])]
    return sorted(set(problems) - _ALLOWED)


def _broken_parameters(old: list[list[Any]], new: list[list[Any]]) -> Iterator[str]:
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if kind in _POSITIONAL and (new_kind not in _POSITIONAL or new_place != place):
            yield f"{name} is no longer argument {place + 1}"
        if default is not None and new_default is None:
            yield f"{name} no longer has a default"
        elif default is not None and new_default != default:
            yield f"the default of {name} was {default}, and is {new_default}"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and has no default"


def broken_flags(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    problems = [f"{command} is gone" for command in old if command not in new]
    for command in old.keys() & new.keys():
        before, after = old[command], new[command]
        problems += [f"{command}: {flag} is gone" for flag in before if flag not in after]
        for flag, facts in after.items():
            if flag in before:
                problems += [f"{command} {flag}: {change}" for change in _changes(before[flag], facts)]
            elif facts["required"]:
                problems.append(f"{command}: {flag} is new and required")
    return sorted(set(problems) - _ALLOWED)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in ("action", "nargs", "const", "default"):
        if old[key] != new[key] and not (key == "default" and old["required"]):  # Then it was never used.
            yield f"its {key} was {old[key]}, and is {new[key]}"
    if new["required"] and not old["required"]:
        yield "it is now required"
    if new["choices"] and (lost := set(old["choices"] or ["every value"]) - set(new["choices"])):
        yield f"it no longer takes {', '.join(sorted(lost))}"
