"""Answers questions about the batch_rl on PYTHONPATH, through its public surface only.

Run as `python -m release.probe FUNCTION SOURCE`, with the argument and the answer in JSON on the standard streams.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

PUBLIC_MODULES = ("", ".agents", ".tools", ".interop.torch", ".interop.d3rlpy", ".interop.dopamine")
ENTRY_POINTS = ("batch_rl.baselines.train", "batch_rl.fixed_replay.train")


def _run(module: str, *flags: str) -> dict[str, Any]:
    """What `python -m MODULE FLAGS` does, but in this process, so that JAX loads only once."""
    output, status = io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", [module, *flags]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return {"status": status, "output": output.getvalue()}


def results(commands: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    return {name: _run(*command) for name, command in commands.items()}


def _parameters(value: Any) -> list[list[Any]] | None:
    """The name, kind and default of each parameter; None for what cannot be called."""
    if (
        not (inspect.isfunction(value) or inspect.isclass(value))
        or value is sys.modules["batch_rl"].UserError
    ):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))]
        for p in inspect.signature(value).parameters.values()
    ]


def names(_: None) -> dict[str, list[list[Any]] | None]:
    # Only signatures are read, so the adapters' heavy libraries need not be installed.
    for name in ("torch.utils.data", "dopamine", "baselines", "tensorflow_probability"):
        sys.modules[name] = mock.Mock(Dataset=object, Sampler=list)
    found = {}
    for module in (importlib.import_module(f"batch_rl{suffix}") for suffix in PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            # Users get these from the reader, and never build them.
            found[path] = None if name in ("Dataset", "Episode", "Games") else _parameters(value)
            if inspect.isclass(value):
                ours = (base for base in value.__mro__ if base.__module__.startswith("batch_rl"))
                members = {member for base in ours for member in vars(base) if not member.startswith("_")}
                found |= {f"{path}.{member}": _parameters(getattr(value, member)) for member in members}
            if dataclasses.is_dataclass(value):
                found |= {f"{path}.{field.name}": None for field in dataclasses.fields(value)}
    return found


def flags(_: None) -> dict[str, dict[str, dict[str, Any]]]:
    """Per command, each flag and positional argument with what decides how it may be typed."""
    commands = re.findall(r"^  ([a-z-]+) ", _run("batch_rl", "--help")["output"], re.MULTILINE)
    found = {}
    for command in [*([module] for module in ENTRY_POINTS), *(["batch_rl", name] for name in commands)]:
        with mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse:
            _run(*command)
        actions = parse.call_args.args[0]._actions
        positional = [action for action in actions if not action.option_strings]
        found[" ".join(command)] = {
            name: {
                "action": next(k.__name__ for k in type(action).__mro__ if k.__module__ == "argparse"),
                "choices": list(action.choices or ()),
                **{key: getattr(action, key) for key in ("nargs", "const", "default", "required")},
            }
            for action in actions
            if not type(action).__module__.startswith("absl")  # It brings flags of its own.
            for name in action.option_strings or [f"argument {positional.index(action) + 1}"]
        }
    return found


if __name__ == "__main__":
    import batch_rl

    if Path(batch_rl.__file__).parents[1] != Path(sys.argv[2]):
        sys.exit(f"Python imported {batch_rl.__file__}, which is not in {sys.argv[2]}.")
    print(json.dumps(globals()[sys.argv[1]](json.load(sys.stdin))))
