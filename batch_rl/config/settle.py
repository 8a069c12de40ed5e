"""Settles the defaults that depend on the environment, or on how the run began.

A run that has begun keeps what it began with, also where a default has changed since its release.
"""

import dataclasses
from typing import Any

from batch_rl.agents.images import image_axis
from batch_rl.agents.networks import PQN_TORSO, Network
from batch_rl.config._build import NONE_IS_A_CHOICE, build_config, takes_torso
from batch_rl.config._catalog import our_name, selector_of
from batch_rl.config._presets import CUSTOM, PRESETS
from batch_rl.config._statements import Reference
from batch_rl.config.settings import Config
from batch_rl.envs.make_env import evaluation_noops
from batch_rl.errors import UserError
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, is_in_colour
from batch_rl.storage.migrations import is_of_an_earlier_release

_EARLIER_NAMES = {"expert": "dqn", "rainbow": "c51"}  # What version 0.2 called the runs of these configs.
_EARLIER_BCQ_PERIOD = 8_000  # Version 0.1's target_update_period.


def settle(config: Config, spec: EnvironmentSpec, begun: Manifest | None, inherits: bool = False) -> Config:
    """Returns the config with which a run trains.

    Args:
        config: the result of `load_config`.
        spec: the environment that the run plays, or that its data is of.
        begun: the run's manifest, if it has finished an iteration.
        inherits: whether the run begins from saved weights.
    """
    if begun:
        config = _as_begun(config, begun)
    config = _with_torso(config, spec, begun)
    config = _with_default(config, "Agent.bootstrap_on_timeout", spec.kind != "atari", begun)
    if not config.offline:
        config = _with_schedule(config, begun, inherits)
    return _with_evaluation_noops(config, spec, begun) if config.runner.eval_noop_max is None else config


def _with_default(config: Config, key: str, default: Any, begun: Manifest | None) -> Config:
    """Gives an unbound setting its default, or the value that a begun run recorded."""
    if config.given.values.get(key) is not None:
        return config
    if not begun:
        return _replaced(config, key, default)
    config = _replaced(config, key, _recorded(begun, key))
    return _noting_kept(config, key, default) if default in (True, "constant") else config


def _with_schedule(config: Config, begun: Manifest | None, inherits: bool) -> Config:
    key, period = "Agent.epsilon_schedule", "Agent.epsilon_decay_period"
    if not inherits:
        return _with_default(config, key, None, begun)
    if config.given.is_typed(period):
        return _with_default(config, key, "linear", begun)
    # A decay period in a gin file is that of an agent which begins from nothing.
    if period in config.given.deliberate and config.agent.epsilon_schedule is None:
        reason = f"the first policy plays at a constant epsilon, unless {key} = 'linear'"
        config = dataclasses.replace(config, unread=config.unread | {period: reason})
    return _with_default(config, key, "constant", begun)


def _with_evaluation_noops(config: Config, spec: EnvironmentSpec, begun: Manifest | None) -> Config:
    key, noops = "Runner.eval_noop_max", evaluation_noops(spec)
    if not noops:
        return config  # Left unset, so that a copy of this config can serve a game that needs them.
    if config.environment.noop_max == 0:
        return _replaced(config, key, 0)
    if begun and begun.settings.get(key) == "0" and config.runner.evaluation_steps:
        note = f"Evaluation now has up to {noops} no-op starts, unlike this run's earlier ones. {key} = 0 keeps those."
        config = dataclasses.replace(config, notes=(*config.notes, note))
    return _replaced(config, key, noops)


def _recorded(begun: Manifest, key: str) -> Any:
    """Returns the value that a run recorded for one of the settings that `settle` decides."""
    values = (True, False, "constant", "linear")
    return next((value for value in values if repr(value) == begun.settings.get(key)), None)


def _replaced(config: Config, key: str, value: Any) -> Config:
    if value is None:
        return config
    section, _, parameter = key.lower().partition(".")
    changed = {section: dataclasses.replace(getattr(config, section), **{parameter: value})}
    return dataclasses.replace(config, **changed, bindings={**config.bindings, key: repr(value)})


def _noting_kept(config: Config, key: str, default: Any) -> Config:
    if (kept := config.bindings.get(key, "None")) == repr(default):
        return config
    note = f"This run began with {key} = {kept}, and keeps it. New runs use {default!r}."
    return dataclasses.replace(config, notes=(*config.notes, note))


def _as_begun(config: Config, begun: Manifest) -> Config:
    """Takes back the changes of default since the release that began the run."""
    given, recorded = config.given, begun.settings
    is_old = is_of_an_earlier_release(begun.platform_of(0).versions)
    period = "Agent.target_update_period"
    if _EARLIER_NAMES.get(given.name) == begun.agent:
        given = dataclasses.replace(given, name=begun.agent, preset=PRESETS[begun.agent].bindings)
    elif (
        given.name == "bcq"
        and period not in given.values
        and recorded.get(period) == repr(_EARLIER_BCQ_PERIOD)
    ):
        given = dataclasses.replace(given, preset={**given.preset, period: _EARLIER_BCQ_PERIOD})
    elif (
        given.name == "pqn"
        and is_old
        and given.values.keys() & {"Agent.network", "Agent.loss", "Agent.exploration"}
    ):
        given = dataclasses.replace(given, preset=CUSTOM.bindings)
    if given is not config.given:
        new, config = config, build_config(given)
        config = _noting_kept(config, "Agent.name", new.agent.name)
        config = (
            _noting_kept(config, period, new.agent.target_update_period) if given.name == "bcq" else config
        )
    # A binding of a part is recorded only if the run reads it, and version 0.2 did not read the indirect ones.
    of_parts = {key for key in config.indirect if our_name(key.rpartition(".")[0])} - recorded.keys()
    dropped = of_parts if is_old else of_parts - given.deliberate
    unrecorded = {
        key for key in NONE_IS_A_CHOICE if config.bindings.get(key) == "None" and key not in recorded
    }
    config = without(config, dropped | unrecorded)
    reasons = dict.fromkeys(sorted(dropped & given.values.keys()), "this run began without it")
    return dataclasses.replace(config, unread=config.unread | reasons, resumes=True)


def without(config: Config, keys: set[str]) -> Config:
    """Returns a config that neither applies nor records these bindings of parts."""
    parts = config.agent.part_bindings
    parts = dataclasses.replace(parts, values={k: v for k, v in parts.values.items() if k not in keys})
    gone = set(map(selector_of, keys))
    return dataclasses.replace(
        config,
        agent=dataclasses.replace(config.agent, part_bindings=parts),
        bindings={key: value for key, value in config.bindings.items() if key not in gone},
        indirect=config.indirect - keys,
    )


def _with_torso(config: Config, spec: EnvironmentSpec, begun: Manifest | None) -> Config:
    """Gives convolutions to images for which `Network` would choose its MLP, such as those with channels."""
    given, shape = config.given, spec.observation_shape
    pixels = spec.observation_dtype == "uint8"
    convolves = bool(config.agent.torso) or (pixels and (len(shape) == 2 or is_in_colour(spec)))
    network = Reference(config.bindings["Agent.network"].strip("@()")) if config.agent.network else None
    is_open = not (convolves or "Agent.torso" in given.values or config.runner.behaviour_policy)
    wanted = "Agent.torso" in begun.settings if begun else True
    if is_open and wanted and image_axis(shape) is not None and network and takes_torso(network):
        if not pixels:
            raise UserError(
                f"Observations of shape {shape} look like images, but are {spec.observation_dtype}, so their scale "
                "is unknown. Log them as uint8, or bind Agent.torso: @NatureTorso if their values are 0 to 255, "
                "None for an MLP, or a torso of your own."
            )
        values = {"Agent.torso": Reference(selector_of("NatureTorso")), **given.values}
        if our_name(network.name) == "PQNNetwork":
            values |= {f"NatureTorso.{key}": value for key, value in PQN_TORSO.items()}
        built = build_config(dataclasses.replace(given, values=values))
        added = {k: v for k, v in built.bindings.items() if k == "Agent.torso" or "NatureTorso." in k}
        agent = dataclasses.replace(config.agent, torso=built.agent.torso)
        config, convolves = dataclasses.replace(config, agent=agent, bindings=config.bindings | added), True
    of_mlp = [k for k, v in given.values.items() if k.endswith(".hidden_sizes") and v != Network.hidden_sizes]
    reasons = dict.fromkeys(of_mlp if convolves else (), "this run has another torso than that MLP")
    return dataclasses.replace(config, unread=config.unread | reasons)
