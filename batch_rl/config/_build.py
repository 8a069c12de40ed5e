"""Fills in a config's defaults, and builds its settings and the parts that they name."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import gin

from batch_rl.agents.networks import PQN_TORSO
from batch_rl.agents.parts import PARTS, PartBindings
from batch_rl.config._catalog import SETTINGS, defaults_of, our_name, selector_of
from batch_rl.config._own_code import OwnCode, read_so_far
from batch_rl.config._statements import Reference
from batch_rl.config.settings import Config, Given
from batch_rl.usercode.blame import blaming

_ONLINE_REPLAY = {
    "Agent.replay_capacity",
    "Agent.first_update_horizon",
    "Agent.horizon_decay_period",
    "Agent.reward_gap_share",
    "Agent.max_priority",
}
_ONLINE_ONLY = _ONLINE_REPLAY | {
    "Runner.num_envs",
    "Runner.behaviour_policy",
    "Agent.min_replay_history",
    "Agent.epsilon_train",
    "Agent.epsilon_decay_period",
    "Agent.epsilon_schedule",
    "Agent.offline_share",
    "Environment.terminal_on_life_loss",
}
_ROLLOUTS_ONLY = {"Agent.rollout_length", "Agent.rollout_epochs", "Agent.q_lambda"}
_TARGET_NETWORK = {"Agent.double_q", "Agent.target_update_period"}
_REPLAY_ONLY = _ONLINE_REPLAY | _TARGET_NETWORK | {"Agent.update_horizon", "Agent.update_period"}


def build_config(given: Given) -> Config:
    chosen = _chosen(given)
    referenced = [r.name for r in _references([*chosen.values(), *(b.value for b in given.users)])]
    effective = _effective(chosen, set(map(our_name, referenced)), given.offline)
    # The bindings of a part that the config does not name reach it only if another part calls it.
    of_parts = {key: value for key, value in chosen.items() if key.partition(".")[0] in PARTS}

    own, part_bindings = OwnCode(given, referenced, effective), PartBindings(of_parts)
    with own.activated(), part_bindings.applied():
        built = {owner: SETTINGS[owner](**_arguments(owner, effective)) for owner in SETTINGS}
        read = read_so_far(given.users)
    named = [own.configurables[name] for name in referenced if name in own.configurables]
    uncalled = {b.name for b in given.users if own.configurables.get(b.selector) not in named} - read

    recorded = {selector_of(key): value for key, value in (effective | of_parts).items()}
    recorded |= dict(sorted({binding.name: binding.value for binding in own.bindings}.items()))
    if "Agent.torso" not in chosen:
        del recorded["Agent.torso"]  # The frames decide, which None would not say: it can mean the MLP.
    return Config(
        offline=given.offline,
        runner=built["Runner"],
        environment=built["Environment"],
        agent=dataclasses.replace(built["Agent"], part_bindings=part_bindings),
        optimizer=built["Optimizer"],
        data=built["OfflineData"],
        bindings={key: repr(value) for key, value in recorded.items()},
        imports=given.imports,
        own_defaults={key: repr(value) for key, value in own.defaults.items() if key in recorded},
        sources=own.sources,
        code=own.checksums(),
        given=given,
        indirect=frozenset(of_parts.keys() - effective.keys() | uncalled),
        notes=given.notes,
        activated=own.activated,
    )


def _chosen(given: Given) -> dict[str, Any]:
    """Returns the values that are forced, else those that are bound, and else those of the agent's preset."""
    # A preset means the shipped part, even if a configurable of the user's has the same name.
    parts = {k: Reference(selector_of(v.name)) for k, v in given.preset.items() if isinstance(v, Reference)}
    chosen = {**given.preset, **parts, **given.values, "Agent.name": given.name, **given.forced}
    if any(key.startswith("NatureTorso.") for key in given.values):
        return nature_torso_for(chosen.get("Agent.network")) | chosen
    return chosen


def nature_torso_for(network: Reference | None) -> dict[str, Any]:
    """Returns the bindings that give a network its `NatureTorso` by name, or none if it takes no torso."""
    name = network and our_name(network.name)
    if network and not name:  # A user's own network may build its torso by itself.
        arguments = inspect.signature(gin.get_configurable(network.name)).parameters.values()
        if not any(a.name == "torso" or a.kind is a.VAR_KEYWORD for a in arguments):
            return {}
    of_pqn = {f"NatureTorso.{key}": value for key, value in PQN_TORSO.items() if name == "PQNNetwork"}
    return {"Agent.torso": Reference(selector_of("NatureTorso")), **of_pqn}


def _effective(chosen: Mapping[str, Any], named: set[str | None], offline: bool) -> dict[str, Any]:
    """Returns the value of every setting that this kind of run uses, and of every parameter of the `named` parts."""
    idle = _REPLAY_ONLY if chosen.get("Agent.replay_scheme") == "rollout" else _ROLLOUTS_ONLY
    idle = idle | _ONLINE_ONLY if offline else idle
    has_data = offline or chosen.get("Agent.offline_share")
    owners = [s for s in SETTINGS if has_data or s != "OfflineData"] + sorted(PARTS.keys() & named)
    return {key: chosen.get(key, default) for key, default in defaults_of(*owners).items() if key not in idle}


def _references(value: Any) -> Iterator[Reference]:
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, list | tuple | dict):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _references(entry)


def _arguments(owner: str, effective: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a settings class or a part."""
    keys = [key for key in effective if key.startswith(f"{owner}.")]
    return {key.partition(".")[2]: _resolve(effective[key], effective) for key in keys}


def _resolve(value: Any, effective: Mapping[str, Any]) -> Any:
    """Turns a `Reference` into the callable that it names, with its bindings. Other values are left unchanged."""
    if not isinstance(value, Reference):
        return value
    if (name := our_name(value.name)) in PARTS:
        arguments = _arguments(name, effective)
        return functools.partial(PARTS[name], **arguments) if arguments else PARTS[name]
    configurable = gin.get_configurable(value.name)
    if value.call and inspect.isclass(configurable) and hasattr(configurable, "apply"):
        return configurable  # `@MyNetwork()`: a module can be built only once the actions are known.
    with blaming(repr(value)):
        return configurable() if value.call else configurable
