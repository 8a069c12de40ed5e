"""Expands `--sweep` flags into one request for each combination of values, each in a folder named for them."""

import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from batch_rl import agents
from batch_rl.errors import UserError
from batch_rl.jobs.request import Request
from batch_rl.storage.discovery import full_path

_MAX_COMBINATIONS = 1000
_MAX_NAME_BYTES = 255  # Of a folder, on most file systems.
_SUBSET = {"subset", "OfflineData.subset"}
# The settings classes and shipped losses, none of whose numbers shapes a network. A user's code may check anything.
_SHAPELESS = {"Agent", "Runner", "Optimizer", *(name for name in agents.__all__ if name.endswith("_loss"))}
_NUMBER = re.compile(r"-?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Setting(NamedTuple):
    name: str
    value: str  # As typed.


class Combination(NamedTuple):
    label: str  # The name of its folder. It is empty in a launch that has no sweep.
    request: Request
    stand_in: str  # The label of the combination whose agent is built and checked for this one.


def combinations(request: Request) -> list[Combination]:
    axes = [_axis(text) for text in request.sweep]
    names = {axis[0].name for axis in axes}
    if len(names) < len(axes):
        raise UserError("Two --sweep flags name the same setting. Put all of its values in one, with commas.")
    if math.prod(map(len, axes)) > _MAX_COMBINATIONS:
        raise UserError(f"The limit is {_MAX_COMBINATIONS:,} combinations. Sweep fewer values.")
    if request.subset and names & _SUBSET:
        raise UserError(
            f"--subset and a sweep of subsets contradict each other. For subsets within {request.subset}, write "
            f"--sweep=subset={request.subset}+10%,{request.subset}+50%."
        )
    if request.replay_root and "replay_root" in names:
        raise UserError(
            "--replay_root and a sweep of it contradict each other. Name all the data in the sweep."
        )
    stand_ins = {setting: stand_in for axis in axes for setting, stand_in in _stand_ins(axis).items()}
    found: dict[str, Combination] = {}
    for settings in itertools.product(*axes):
        label = _folder_name(settings)
        if label in found:
            raise UserError(f"Two values of the sweep would share the folder {label}. Rename or drop one.")
        if len(os.fsencode(label)) > _MAX_NAME_BYTES:
            raise UserError(f"{label[:60]}... is too long a folder name. Sweep gin files of these settings.")
        own = dataclasses.replace(request, root=str(full_path(request.root) / label), sweep=())
        stand_in = _folder_name(stand_ins.get(setting, setting) for setting in settings)
        found[label] = Combination(label, functools.reduce(_with_setting, settings, own), stand_in)
    return list(found.values())


def _with_setting(request: Request, setting: Setting) -> Request:
    (name, value), files = setting, request.gin_files
    if name == "subset":
        return dataclasses.replace(request, subset=value)
    if name == "replay_root":
        return dataclasses.replace(request, replay_root=value)
    if name == "gin_files":
        place = len(files) if request.sweep_after is None else request.sweep_after
        return dataclasses.replace(request, gin_files=[*files[:place], value, *files[place:]])
    return dataclasses.replace(request, gin_bindings=[*request.gin_bindings, f"{name}={value}"])


def _stand_ins(axis: list[Setting]) -> dict[Setting, Setting]:
    """Maps each value that needs no agent of its own to the one whose agent is checked for it.

    Building an agent takes about half a second. A number that shapes no weights can only be too small or too large,
    so it is enough to build the agents at both ends of its range. A subset changes no agent at all.
    """
    owner = axis[0].name.partition(".")[0]
    if axis[0].name in _SUBSET:
        return dict.fromkeys(axis, axis[0])
    if owner not in _SHAPELESS or not all(_NUMBER.fullmatch(value) for _, value in axis):
        return {}
    ordered = sorted(axis, key=lambda setting: float(setting.value))
    return dict.fromkeys(ordered[1:], ordered[-1])


def note_on_repeats(experiments: Mapping[str, Hashable]) -> str | None:
    """Returns a note if some combinations are the same experiment, and refuses a sweep in which all are.

    `experiments` maps the name of each combination's folder to its resolved config and its data.
    """
    folders: dict[Hashable, list[str]] = {}
    for label, experiment in experiments.items():
        folders.setdefault(experiment, []).append(label)
    if not (same := next((" and ".join(labels[:2]) for labels in folders.values() if len(labels) > 1), None)):
        return None
    if len(folders) == 1:
        raise UserError(
            f"The sweep changes nothing: {same} have the same settings. The agent may not use that setting, or "
            "another flag may win over it. `--dry_run` of a training command prints those that count."
        )
    return f"Some combinations have the same settings, and will repeat each other: {same}."


def _split_values(text: str) -> list[str]:
    """Splits at commas, except those inside brackets or quotes, as in (64, 64)."""
    values, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.S):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _axis(text: str) -> list[Setting]:
    name, _, values = (part.strip() for part in text.partition("="))
    entries = _split_values(values)
    if not all(entries) or not ("." in name or name in ("subset", "replay_root", "gin_files")):
        raise UserError(
            f"Cannot read --sweep={text}. Write it like --sweep=Agent.gamma=0.9,0.99 or --sweep=subset=1%,10%."
        )
    if name in ("Runner.seed", "Environment.game_name"):
        raise UserError(f"{name} cannot be swept. Name its values with --seeds or --games.")
    return [Setting(name, entry) for entry in dict.fromkeys(entries)]


def _folder_name(settings: Iterable[Setting]) -> str:
    return ",".join(sorted(_label(name, value) for name, value in settings))


def _label(name: str, value: str) -> str:
    if name == "gin_files":
        value = Path(value).stem
    elif name == "replay_root":
        value = Path(value).name
    else:
        value = value.strip("'\"@")
    return re.sub(r"[^\w.%+=-]+", "_", f"{name}={value}")
