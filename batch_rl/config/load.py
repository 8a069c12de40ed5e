"""From gin files, bindings and flags to a checked `Config`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin

from batch_rl.agents.networks import PQN_TORSO
from batch_rl.config import legacy
from batch_rl.config._catalog import PARTS, SETTINGS, our_name, parameters
from batch_rl.config._checks import check_offline, check_online, idle_settings
from batch_rl.config._macros import expand_macros, unused_macro_note, with_constant
from batch_rl.config._own_code import (
    bound_in_gin,
    code_checksums,
    own_configurables,
    own_defaults,
    own_names,
    run_imports,
    working_directory_importable,
)
from batch_rl.config._presets import CORRECTED, agent_spelling, check_agent_flag, check_name, preset_for
from batch_rl.config._statements import Binding, Import, Reference, folders_of, read_statements
from batch_rl.config._values import checked_value, read_bare_word
from batch_rl.config.settings import ATARI_OPTIONS, Config
from batch_rl.dataset.layout import RunFolder
from batch_rl.envs.games import parse_game, settle_sticky
from batch_rl.envs.gym import id_modules
from batch_rl.errors import suggest
from batch_rl.system.blame import blaming
from batch_rl.system.modules import own_sources
from batch_rl.system.trust import Received

_HORIZON_SCHEDULE = ("Agent.first_update_horizon", "Agent.horizon_decay_period")
_ONLINE_ONLY = {
    *_HORIZON_SCHEDULE,
    "Runner.num_envs",
    "Runner.behaviour_policy",
    "Agent.min_replay_history",
    "Agent.epsilon_train",
    "Agent.epsilon_decay_period",
    "Agent.epsilon_schedule",
    "Agent.replay_capacity",
    "Agent.offline_share",
    "Environment.terminal_on_life_loss",
}
_ROLLOUTS_ONLY = {"Agent.rollout_length", "Agent.rollout_epochs", "Agent.q_lambda"}
_REPLAY_ONLY = {
    *_HORIZON_SCHEDULE,
    "Agent.update_horizon",
    "Agent.double_q",
    "Agent.update_period",
    "Agent.target_update_period",
    "Agent.replay_capacity",
}
# Format version 1 does not list these settings, so they are recorded only if they differ from the default. A run
# that leaves them alone then records the same settings, and writes the same bytes, in every release.
_RECORDED_IF_SET = {
    *_HORIZON_SCHEDULE,
    "Agent.torso",
    "Agent.epsilon_schedule",
    "Runner.precision",
    "Runner.deterministic",
    "Runner.device_replay_gb",
    "Environment.terminal_on_life_loss",
    "Optimizer.max_grad_norm",
    "Optimizer.weight_decay",
    "Optimizer.factory",
    "Agent.augment",
    "Agent.offline_share",
    *(f"Environment.{name}" for name in ATARI_OPTIONS),
}


def load_config(
    files: Sequence[str] = (),
    bindings: Sequence[str] = (),
    *,
    offline: bool = False,
    agent_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    text: str = "",
    received: Received | None = None,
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
        received: the folders that `text` came from, and whether code in them may run.
        trust: whether code may run from a run folder that holds one of the gin files.

    Example:
        config = load_config(["configs/dqn.gin"], overrides=shorthands(game="Pong", seed=1))
    """
    statements = read_statements(files, bindings, text)
    imports = [s for s in statements if isinstance(s, Import)]
    given, unused_macros = expand_macros([s for s in statements if isinstance(s, Binding)])
    if runs := [folder for folder in folders_of(statements) if RunFolder(folder).looks_like_a_run()]:
        received = Received(runs, trust)
    is_old = legacy.has_old_names(imports, given, agent_name)
    modules = run_imports(legacy.own_imports(imports) if is_old else imports, received)
    given = list(map(with_constant, given))
    notes: list[str] = []
    if is_old:
        given, name, notes = legacy.translate(given, agent_name, offline)
    else:
        name = _choose_agent(given, agent_name)
    notes += map(unused_macro_note, unused_macros)

    values, users = _sort_bindings([*given, *_override_bindings(overrides or {}, given, notes)])
    _settle_game(values)
    effective = _with_defaults(name, values, users, offline, notes)
    notes += idle_settings(effective, values)

    referenced = [r.name for r in _references([*effective.values(), *(b.value for b in users)])]
    selectors = [n for n in (*(b.selector for b in users), *referenced) if not our_name(n)]
    configurables = own_configurables(selectors)
    defaults = own_defaults(configurables)
    users += _unbound(defaults, users)
    gym_imports = id_modules(effective["Environment.gym_id"])
    with working_directory_importable(bool(modules), received):
        if received and not offline:
            run_imports([Import(module, "Environment.gym_id") for module in gym_imports], received)
        sources = own_sources([*modules, *gym_imports])

    activated: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    if modules or selectors or (received and gym_imports):
        activated = functools.partial(bound_in_gin, effective, users, [*modules, *gym_imports], received)
    with activated():
        sections = {selector: _build_section(selector, effective) for selector in SETTINGS}
    recorded = {**effective, **{b.name: b.value for b in sorted(users, key=lambda b: b.name)}}
    config = Config(
        offline=offline,
        runner=sections["Runner"],
        environment=sections["Environment"],
        agent=sections["Agent"],
        optimizer=sections["Optimizer"],
        data=sections["OfflineData"],
        bindings={k: repr(v) for k, v in recorded.items() if k not in _RECORDED_IF_SET or v != _default(k)},
        imports=modules,
        own_defaults={key: repr(value) for key, value in defaults.items() if key in recorded},
        sources=sources,
        code=code_checksums(sources, configurables),
        corrected={key: old for key, old in CORRECTED.get(name, {}).items() if f"Agent.{key}" not in values},
        notes=tuple(dict.fromkeys(notes)),
        activated=activated,
    )
    (check_offline if offline else check_online)(config)
    return config


def _default(key: str) -> Any:
    selector, _, parameter = key.partition(".")
    return parameters(selector)[parameter].default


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
            bindings.append(Binding(selector, parameter, value, "The arguments"))
    return bindings


def _sort_bindings(bindings: Sequence[Binding]) -> tuple[dict[str, Any], list[Binding]]:
    """Splits bindings into the checked values of batch_rl's parameters, and the bindings of the user's own code.

    If a parameter is bound twice, the last binding wins.
    """
    values: dict[str, Any] = {}
    users: dict[str, Binding] = {}
    for binding in bindings:
        if (ours := our_name(binding.selector)) is None:
            users[binding.name] = dataclasses.replace(binding, value=read_bare_word(binding.value))
        else:
            key, value = _check_binding(dataclasses.replace(binding, selector=ours))
            values[key] = value
    return values, list(users.values())


def _unbound(defaults: Mapping[str, Any], users: Sequence[Binding]) -> list[Binding]:
    """Returns a binding for each of the `defaults` that the user has not bound, with or without a module prefix."""
    bound = {(b.selector.rpartition(".")[2], b.parameter) for b in users if "/" not in b.selector}
    found = {}
    for key, value in defaults.items():
        selector, _, parameter = key.rpartition(".")
        if (short := (selector.rpartition(".")[2], parameter)) not in bound:
            found[short] = Binding(selector, parameter, value, f"The default of {key}")
    return list(found.values())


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
            return binding.name, Reference(ours)  # `@dqn_loss()` can only mean `@dqn_loss`.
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


def _references(value: Any) -> Iterator[Reference]:
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, list | tuple | dict):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _references(entry)


def _with_defaults(
    name: str, values: dict[str, Any], users: Sequence[Binding], offline: bool, notes: list[str]
) -> dict[str, Any]:
    """Returns the value of every parameter that this run uses: as bound, or else the preset's, or else the default.

    It adds to `notes` if the config binds a parameter that the run does not use.
    """
    notes += check_name(name, values)
    chosen = {
        "Agent.exploration": Reference("epsilon_greedy"),
        **preset_for(name, values).bindings,
        **values,
    }
    chosen["Agent.name"] = name
    if any(key.startswith("NatureTorso.") for key in values):
        chosen.setdefault("Agent.torso", Reference("NatureTorso"))
        # Binding one NatureTorso setting must not undo PQN's other ones.
        if chosen.get("Agent.network") == Reference("PQNNetwork"):
            chosen = {f"NatureTorso.{key}": value for key, value in PQN_TORSO.items()} | chosen
    idle = _REPLAY_ONLY if chosen.get("Agent.replay_scheme") == "rollout" else _ROLLOUTS_ONLY
    idle = idle | _ONLINE_ONLY if offline else idle
    named = {our_name(r.name) for r in _references([*chosen.values(), *(b.value for b in users)])}
    has_data = offline or chosen.get("Agent.offline_share")
    selectors = [s for s in SETTINGS if has_data or s != "OfflineData"] + [s for s in PARTS if s in named]
    effective = {
        key: chosen.get(key, parameter.default)
        for selector in selectors
        for parameter in parameters(selector).values()
        if (key := f"{selector}.{parameter.name}") not in idle
    }
    if unused := [key for key in values if key not in effective]:
        mode = "offline" if offline else "online"
        notes.append(f"Ignored, as the {mode} {name} agent does not use them: {', '.join(unused)}.")
    return effective


def _section(values: Mapping[str, Any], selector: str) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{selector}.")}


def _build_section(selector: str, effective: Mapping[str, Any]) -> Any:
    arguments = {key: _resolve(value, effective) for key, value in _section(effective, selector).items()}
    return SETTINGS[selector](**arguments)


def _resolve(value: Any, effective: Mapping[str, Any]) -> Any:
    """Turns a `Reference` into the callable that it names, with its bindings. Other values are left unchanged."""
    if not isinstance(value, Reference):
        return value
    if value.name in PARTS and our_name(value.name):
        arguments = _section(effective, value.name)
        return functools.partial(PARTS[value.name], **arguments) if arguments else PARTS[value.name]
    configurable = gin.get_configurable(value.name)
    if value.call and inspect.isclass(configurable) and hasattr(configurable, "apply"):
        return configurable  # `@MyNetwork()`: a module can be built only once the actions are known.
    with blaming(repr(value)):
        return configurable() if value.call else configurable
