"""From gin files, bindings and flags to a checked `Config`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from batch_rl.config import dopamine as legacy
from batch_rl.config._build import build_config
from batch_rl.config._catalog import (
    PARTS,
    SETTINGS,
    our_name,
    parameters,
    selector_of,
    unregister_hidden_parts,
)
from batch_rl.config._macros import expand_macros, unused_macro_note, with_constant
from batch_rl.config._own_code import own_names, run_imports
from batch_rl.config._presets import CUSTOM, PRESETS, agent_spelling, check_agent_flag, check_name
from batch_rl.config._statements import (
    ARGUMENTS,
    SAVED,
    SHIPPED,
    Binding,
    Import,
    Reference,
    file_of,
    read_statements,
)
from batch_rl.config._values import checked_value, read_bare_word
from batch_rl.config.given import Given
from batch_rl.config.settings import Config
from batch_rl.envs.games import parse_game, settle_frame_skip, settle_sticky
from batch_rl.envs.gym import id_modules
from batch_rl.errors import suggest
from batch_rl.storage.layout import RunFolder
from batch_rl.usercode.trust import ImportGuard, remember_as_own

LAUNCHES = ".launches"  # The folder in which the launcher keeps its copies of a config.


def load_config(
    files: Sequence[str] = (),
    bindings: Sequence[str] = (),
    *,
    offline: bool = False,
    agent_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    text: str = "",
    guard: ImportGuard | None = None,
    trust: bool = False,
) -> Config:
    """Reads `text`, the files and the bindings, in that order, and returns the checked `Config`.

    Gin's global state is left as it was: see `Config.activated`.

    Args:
        files: the paths of gin files.
        bindings: gin statements, such as "Runner.num_iterations = 10".
        offline: whether the run learns only from fixed data.
        agent_name: the `--agent_name` flag. It must agree with any `Agent.name` that is bound.
        overrides: values by parameter, such as {"Runner.seed": 1}. They win over all else, unless they are
            None.
        text: a saved config, such as a run's `config.gin`.
        guard: the folders that `text` came from, and whether code in them may run.
        trust: whether code may run from a run folder that holds one of the gin files.

    Example:
        config = load_config(["configs/dqn.gin"], overrides=shorthands(game="Pong", seed=1))
    """
    statements = read_statements(files, bindings, text)
    imports = [s for s in statements if isinstance(s, Import)]
    written, unused_macros = expand_macros([s for s in statements if isinstance(s, Binding)])
    folders = {file.parent for file in map(file_of, statements) if file}
    if runs := [folder for folder in folders if RunFolder(folder).looks_like_a_run()]:
        guard = ImportGuard(runs, trust)
    is_old = legacy.has_old_names(imports, written, agent_name)
    modules = run_imports(legacy.own_imports(imports) if is_old else imports, guard)
    unregister_hidden_parts()
    written = list(map(with_constant, written))
    notes: list[str] = []
    if is_old:
        bound, preset, name, notes = legacy.translate(written, agent_name, offline)
    else:
        bound, name = written, _choose_agent(written, agent_name)
        preset = name
    if any(legacy.is_old(binding) and file_of(binding) for binding in written):
        bound.insert(0, Binding("Runner", "eval_noop_max", 0, SAVED))  # The old code had no no-op starts.
    notes += map(unused_macro_note, unused_macros)
    arguments = _override_bindings(overrides or {}, bound, notes)
    values, users, places = _sort_bindings([*bound, *arguments])
    _settle_game(values)
    notes += check_name(name, values)
    gym_modules = id_modules(values.get("Environment.gym_id"))
    if guard and not offline:
        run_imports([Import(module, "Environment.gym_id") for module in gym_modules], guard)
    config = build_config(
        Given(
            name=name,
            offline=offline,
            preset=PRESETS.get(preset, CUSTOM).bindings,
            values=values,
            users=users,
            places=places,
            deliberate=_deliberate([*written, *arguments], runs),
            imports=modules,
            guard=guard,
            notes=tuple(notes),
        )
    )
    if not guard:
        remember_as_own(source.path for source in config.sources.values())
    return config


def _deliberate(bindings: Sequence[Binding], runs: Sequence[Path]) -> frozenset[str]:
    """Returns the names that the user has bound, and not only a file that batch_rl ships or wrote."""

    def by_the_user(binding: Binding) -> bool:
        if not (file := file_of(binding)):
            return binding.where != SAVED
        saved = file.parent.name == LAUNCHES or file in (RunFolder(run).config for run in runs)
        return not (saved or file.is_relative_to(SHIPPED))

    last = {_short_name(binding): binding for binding in bindings}
    return frozenset(name for name, binding in last.items() if by_the_user(binding))


def _short_name(binding: Binding) -> str:
    return f"{our_name(binding.selector) or binding.selector}.{binding.parameter}"


def shorthands(
    *,
    game: str | None = None,
    seed: int | None = None,
    sticky_actions: bool | None = None,
    subset: str | None = None,
) -> dict[str, Any]:
    """Returns the `overrides` for `load_config` that flags such as `--game` and `--seed` stand for."""
    return {
        "Environment.game_name": game,
        "Environment.sticky_actions": sticky_actions,
        "Runner.seed": seed,
        "OfflineData.subset": subset,
    }


def _choose_agent(bindings: Sequence[Binding], flag: str | None) -> str:
    flag = flag and agent_spelling(flag)
    bound = [agent_spelling(binding.value) for binding in bindings if binding.name == "Agent.name"]
    name = bound[-1] if bound else flag or "dqn"
    check_agent_flag(flag, name)
    return name


def _override_bindings(
    overrides: Mapping[str, Any], earlier: Sequence[Binding], notes: list[str]
) -> list[Binding]:
    bound = [binding.value for binding in earlier if binding.name == "OfflineData.subset"]
    if bound and (flag := overrides.get("OfflineData.subset")) and bound[-1] not in ("all", flag):
        notes.append(
            f"--subset replaces the config's subset, {bound[-1]}. For both, pass --subset={bound[-1]}+{flag}."
        )
    bindings = []
    for key, value in overrides.items():
        selector, _, parameter = key.partition(".")
        if value is not None:
            bindings.append(Binding(selector, parameter, value, ARGUMENTS))
    return bindings


def _sort_bindings(bindings: Sequence[Binding]) -> tuple[dict[str, Any], list[Binding], dict[str, str]]:
    """Splits bindings into the checked values of batch_rl's parameters, and the bindings of the user's own code.

    If a parameter is bound twice, the last binding wins. The third result says where each of those is.
    """
    values: dict[str, Any] = {}
    users: dict[str, Binding] = {}
    for binding in bindings:
        if (ours := our_name(binding.selector)) is None:
            users[binding.name] = dataclasses.replace(binding, value=read_bare_word(binding.value))
        else:
            key, value = _check_binding(dataclasses.replace(binding, selector=ours))
            values[key] = value
    return values, list(users.values()), {_short_name(binding): binding.where for binding in bindings}


def _check_binding(binding: Binding) -> tuple[str, Any]:
    known = parameters(binding.selector)
    if binding.parameter not in known:
        everything = [f"{owner}.{name}" for owner in (*SETTINGS, *PARTS) for name in parameters(owner)]
        elsewhere = [name for name in everything if name.endswith(f".{binding.parameter}")]
        hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(binding.name, everything)
        hint = hint or f" It has: {', '.join(known) or 'none'}."
        raise binding.error(f"{binding.selector} has no parameter '{binding.parameter}'.{hint}")
    value = checked_value(binding, known[binding.parameter].annotation)
    if isinstance(value, Reference):
        if ours := our_name(value.name):
            return binding.name, Reference(selector_of(ours))  # `@dqn_loss()` can only mean `@dqn_loss`.
        try:
            gin.get_configurable(value.name)
        except (ValueError, KeyError):
            hint = suggest(value.name, [*PARTS, *own_names()])
            fix = hint or " Mark it with @gin.configurable, and import its module."
            raise binding.error(f"gin does not know {value!r}.{fix}") from None
    return binding.name, value


def _settle_game(values: dict[str, Any]) -> None:
    typed = values.get("Environment.game_name")
    if typed is None:
        return
    values["Environment.game_name"] = parse_game(typed).name
    if (sticky := settle_sticky(typed, values.get("Environment.sticky_actions"))) is not None:
        values["Environment.sticky_actions"] = sticky
    if (skip := settle_frame_skip(typed, values.get("Environment.frame_skip"))) is not None:
        values["Environment.frame_skip"] = skip
