"""From gin files, bindings and flags to a checked `Config`."""

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gin

from batch_rl.envs._games import parse_game
from batch_rl.errors import UserError, suggest
from batch_rl.experiment._catalog import CUSTOM, PARTS, PRESETS, SETTINGS, parameters
from batch_rl.experiment._config_checks import check_offline, check_online, idle_settings
from batch_rl.experiment._gin_macros import expand_macros, unused_macro_note
from batch_rl.experiment._gin_source import Binding, Import, Reference, read_statements
from batch_rl.experiment._gin_values import checked_value, read_bare_word
from batch_rl.experiment._legacy import translate
from batch_rl.experiment._legacy_names import OLD_IMPORTS
from batch_rl.experiment._settings import Config

_ONLINE_ONLY = {
    "Runner.num_envs",
    "Runner.behaviour_policy",
    "Agent.min_replay_history",
    "Agent.epsilon_train",
    "Agent.epsilon_decay_period",
    "Agent.replay_capacity",
}


def load_config(
    files: Sequence[str] = (),
    bindings: Sequence[str] = (),
    *,
    offline: bool = False,
    agent_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    text: str = "",
) -> Config:
    """Reads `text`, the files and the bindings, in that order. `overrides` win over all of them.

    Users' own configurables are bound in gin's global state, so a process has one config at a time.
    """
    statements = read_statements(files, bindings, text)
    imports = _run_imports([s for s in statements if isinstance(s, Import)])
    given, unused = expand_macros([s for s in statements if isinstance(s, Binding)])
    name, translated, notes = translate(given, agent_name, offline)
    notes += map(unused_macro_note, unused)
    for key, value in (overrides or {}).items():
        selector, _, parameter = key.partition(".")
        if key == "OfflineData.subset" and (earlier := [b for b in translated if b.name == key]):
            notes += _replaced_subset(earlier[-1].value, value)
        translated.append(Binding(selector, parameter, value, "The command line"))

    values: dict[str, Any] = {}
    users: dict[str, Binding] = {}
    for binding in translated:
        if (ours := _our_name(binding.selector)) is None:
            users[binding.name] = dataclasses.replace(binding, value=read_bare_word(binding.value))
        else:
            key, value = _check_binding(dataclasses.replace(binding, selector=ours))
            values[key] = value
    _settle_game(values)
    effective = _with_defaults(name, values, list(users.values()), offline, notes)
    notes += idle_settings(effective)
    _bind_in_gin(effective, list(users.values()))
    sections = {
        selector: cls(
            **{key: _resolve(value, effective) for key, value in _section(effective, selector).items()}
        )
        for selector, cls in SETTINGS.items()
    }
    config = Config(
        runner=sections["Runner"],
        environment=sections["Environment"],
        agent=sections["Agent"],
        optimizer=sections["Optimizer"],
        data=sections["OfflineData"],
        bindings={
            key: repr(value)
            for key, value in {**effective, **{k: users[k].value for k in sorted(users)}}.items()
        },
        imports=imports,
        notes=tuple(dict.fromkeys(notes)),
    )
    (check_offline if offline else check_online)(config)
    return config


def _replaced_subset(bound: Any, flag: str) -> list[str]:
    if bound in ("all", flag):
        return []
    return [f"--subset replaces the config's subset, {bound}. For both, pass --subset={bound}+{flag}."]


def _run_imports(imports: Sequence[Import]) -> tuple[str, ...]:
    wanted = {statement.module: statement for statement in imports if not OLD_IMPORTS.match(statement.module)}
    if wanted and os.getcwd() not in sys.path:  # As under `python -m`, but not under `batch-rl`.
        sys.path.append(os.getcwd())
    for module, statement in wanted.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(
                f"{statement.where}: cannot import {module} ({error}). Install it, or put it on PYTHONPATH."
            ) from error
    return tuple(wanted)


def _our_name(selector: str) -> str | None:
    """The short name of a settings class or shipped part, or None for anything else."""
    name = selector.removeprefix("batch_rl.")
    # Dopamine has a QuantileNetwork too, which could not run here and so cannot be what is meant.
    if name in PARTS and name == selector and not hasattr(sys.modules.get("dopamine.jax.networks"), name):
        try:
            gin.get_configurable(name)
        except KeyError:
            raise UserError(
                f"Both batch_rl and an imported module define {name}. Rename yours, or put its module's name "
                f"before it and write batch_rl.{name} for ours."
            ) from None
    return name if name in SETTINGS or name in PARTS else None


def _check_binding(binding: Binding) -> tuple[str, Any]:
    known = parameters(binding.selector)
    if binding.parameter not in known:
        everything = [f"{owner}.{name}" for owner in (*SETTINGS, *PARTS) for name in parameters(owner)]
        elsewhere = [name for name in everything if name.endswith(f".{binding.parameter}")]
        hint = suggest(binding.name, elsewhere or everything) or f" It has: {', '.join(known) or 'none'}."
        raise binding.error(f"{binding.selector} has no parameter '{binding.parameter}'.{hint}")
    value = checked_value(binding, known[binding.parameter].annotation)
    if isinstance(value, Reference):
        if ours := _our_name(value.name):
            return binding.name, Reference(ours)  # `@dqn_loss()` can only mean `@dqn_loss`.
        try:
            gin.get_configurable(value.name)
        except (ValueError, KeyError):
            hint = suggest(value.name, PARTS) or " Mark it with @gin.configurable, and import its module."
            raise binding.error(f"gin does not know {value!r}.{hint}") from None
    return binding.name, value


def _settle_game(values: dict[str, Any]) -> None:
    typed = values.get("Environment.game_name")
    if typed is None:
        return
    values["Environment.game_name"], implied = parse_game(typed)
    if implied is not None and values.setdefault("Environment.sticky_actions", implied) != implied:
        raise UserError(
            f"The id {typed} means sticky actions {'on' if implied else 'off'}, but the config has them "
            f"{'off' if implied else 'on'}. Name the game as {values['Environment.game_name']}, or pass "
            f"--{'' if implied else 'no'}sticky_actions."
        )


def _references(value: Any) -> Iterator[Reference]:
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, list | tuple | dict):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _references(entry)


def _with_defaults(
    name: str, values: dict[str, Any], users: Sequence[Binding], offline: bool, notes: list[str]
) -> dict[str, Any]:
    """Every parameter that this run uses, bound or not."""
    if name not in PRESETS and not any(
        f"Agent.{part}" in values for part in ("network", "loss", "exploration")
    ):
        raise UserError(
            f"Unknown agent '{name}'.{suggest(name, PRESETS)} Use one of {', '.join(PRESETS)}, "
            "or bind Agent.loss or Agent.network for an agent of your own."
        )
    chosen = {
        "Agent.exploration": Reference("epsilon_greedy"),
        **PRESETS.get(name, CUSTOM).bindings,
        **values,
    }
    chosen["Agent.name"] = name
    named = {_our_name(r.name) for r in _references([*chosen.values(), *(b.value for b in users)])}
    selectors = [s for s in SETTINGS if offline or s != "OfflineData"] + [s for s in PARTS if s in named]
    effective = {
        key: chosen.get(key, parameter.default)
        for selector in selectors
        for parameter in parameters(selector).values()
        if not ((key := f"{selector}.{parameter.name}") in _ONLINE_ONLY and offline)
    }
    if unused := [key for key in values if key not in effective]:
        mode = "offline" if offline else "online"
        notes.append(f"Ignored, as the {mode} {name} agent does not use them: {', '.join(unused)}.")
    return effective


def _section(values: Mapping[str, Any], selector: str) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{selector}.")}


def _bind_in_gin(effective: Mapping[str, Any], users: Sequence[Binding]) -> None:
    gin.clear_config()
    for key, value in effective.items():
        if key.partition(".")[0] in PARTS:
            gin.bind_parameter(f"batch_rl.{key}", value)
    for binding in users:
        try:
            gin.get_configurable(binding.selector)
        except (ValueError, KeyError):
            old_names = ["LoggedDQNAgent", "LoggedRunner", "FixedReplayRunner", "create_atari_environment"]
            hint = suggest(binding.selector.rpartition(".")[2], [*SETTINGS, *PARTS, *old_names])
            raise binding.error(
                f"{binding.name} is not supported: nothing is called {binding.selector}."
                + (hint or " If it is yours, import its module in the gin file.")
            ) from None
        try:
            gin.parse_config(f"{binding.name} = {binding.value!r}")
        except (ValueError, KeyError, SyntaxError) as error:
            raise binding.error(str(error).splitlines()[0]) from None


def _resolve(value: Any, effective: Mapping[str, Any]) -> Any:
    """The callable that a reference names, with its bindings."""
    if not isinstance(value, Reference):
        return value
    if value.name in PARTS:
        arguments = _section(effective, value.name)
        return functools.partial(PARTS[value.name], **arguments) if arguments else PARTS[value.name]
    configurable = gin.get_configurable(value.name)
    if value.call and inspect.isclass(configurable) and hasattr(configurable, "apply"):
        return configurable  # `@MyNetwork()`: a module can be built only once the actions are known.
    return configurable() if value.call else configurable
