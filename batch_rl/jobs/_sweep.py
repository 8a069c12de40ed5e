"""A sweep: one launch for each combination of some settings' values, each in a folder named for them."""

import dataclasses
import itertools
import math
import re
from pathlib import Path

from batch_rl.dataset.discovery import full_path
from batch_rl.errors import UserError
from batch_rl.jobs.request import Request

_MAX_COMBINATIONS = 1000


def combinations(request: Request) -> dict[str, Request]:
    """A request for each combination, by the name of its folder. With no sweep, that name is empty."""
    axes = [_axis(text) for text in request.sweep]
    if len({axis[0][0] for axis in axes}) < len(axes):
        raise UserError("Two --sweep flags name the same setting. Put all of its values in one, with commas.")
    if math.prod(map(len, axes)) > _MAX_COMBINATIONS:
        raise UserError(
            f"That is more than the limit of {_MAX_COMBINATIONS:,} combinations. Sweep fewer values."
        )
    requests: dict[str, Request] = {}
    for settings in itertools.product(*axes):
        label = ",".join(sorted(_label(name, value) for name, value in settings))
        if label in requests:
            raise UserError(f"Two values of the sweep would share the folder {label}. Rename or drop one.")
        one = dataclasses.replace(request, root=str(full_path(request.root) / label), sweep=())
        for name, value in settings:
            if name == "subset":
                one = dataclasses.replace(one, subset=value)
            elif name == "gin_files":
                one = dataclasses.replace(one, gin_files=[*one.gin_files, value])
            else:
                one = dataclasses.replace(one, gin_bindings=[*one.gin_bindings, f"{name}={value}"])
        requests[label] = one
    return requests


def _axis(text: str) -> list[tuple[str, str]]:
    name, _, values = (part.strip() for part in text.partition("="))
    # A comma inside brackets belongs to its value, as in (64, 64).
    entries = [entry.strip() for entry in re.split(r",(?![^()\[\]]*[)\]])", values)]
    if not all(entries) or not ("." in name or name in ("subset", "gin_files")):
        raise UserError(
            f"Cannot read --sweep={text}. Write it like --sweep=Agent.gamma=0.9,0.99 or --sweep=subset=1%,10%."
        )
    if name in ("Runner.seed", "Environment.game_name"):
        raise UserError(f"{name} cannot be swept. Name its values with --seeds or --games.")
    return [(name, entry) for entry in dict.fromkeys(entries)]


def _label(name: str, value: str) -> str:
    value = Path(value).stem if name == "gin_files" else value.strip("'\"@")
    return re.sub(r"[^\w.%+=-]+", "_", f"{name}={value}")
