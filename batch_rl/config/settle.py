"""Settles the defaults that depend on the environment, or on how the run began.

A run that has begun keeps the values that it recorded for them, and for any default that has changed since.
"""

import ast
import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from batch_rl.agents.torsos import image_axis
from batch_rl.config._build import build_config, nature_torso_for
from batch_rl.config._catalog import checked_value, our_name
from batch_rl.config._checks import check_scheme
from batch_rl.config._statements import BareWord, Binding, Reference
from batch_rl.config.settings import Config, Given
from batch_rl.config.unread import has_torso, without
from batch_rl.envs.options import evaluation_noops
from batch_rl.errors import UserError
from batch_rl.storage.manifest import EnvironmentSpec, Manifest
from batch_rl.storage.migrations import applied_indirect_bindings, changed_defaults

_SCHEDULE = "Agent.epsilon_schedule"
_NOOPS = "Runner.eval_noop_max"


def settle(config: Config, spec: EnvironmentSpec, begun: Manifest | None, inherits: bool = False) -> Config:
    """Returns the config with which a run trains.

    Args:
        config: the result of `load_config`.
        spec: the environment that the run plays, or that its data is of.
        begun: the run's manifest, if it has finished an iteration.
        inherits: whether the run begins from saved weights.
    """
    defaults = _defaults(config.given, spec, inherits)
    values, notes = _as_recorded(config, defaults, begun) if begun else (defaults, [])
    if not begun or "Agent.torso" in begun.settings:
        values |= _convolutions(config, spec)
    if config.runner.eval_noop_max is None and (noops := evaluation_noops(spec)):
        # For other games it stays unset, so that a copy of this config can serve a game that needs them.
        values[_NOOPS] = 0 if config.environment.noop_max == 0 else noops
        if values[_NOOPS] and begun and begun.settings.get(_NOOPS) == "0" and config.runner.evaluation_steps:
            notes.append(
                f"Evaluation now has up to {noops} no-op starts, unlike this run's earlier ones. {_NOOPS} = 0 "
                "keeps those."
            )
    config = with_values(config, values)
    check_scheme(config)
    if begun:
        config = without(config, _unrecorded(config, begun))
    return dataclasses.replace(config, notes=(*config.notes, *notes), resumes=bool(begun))


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Builds the config again with these values, which are not checked, by names such as "Runner.training_steps"."""
    return build_config(dataclasses.replace(config.given, forced={**config.given.forced, **values}))


def _defaults(given: Given, spec: EnvironmentSpec, inherits: bool) -> dict[str, Any]:
    """Returns what a new run would take for the settings that are unset, and that it must keep once it has begun."""
    defaults: dict[str, Any] = {"Agent.bootstrap_on_timeout": spec.kind != "atari", _SCHEDULE: None}
    if inherits:
        # A decay period in a gin file is that of an agent which begins from nothing.
        defaults[_SCHEDULE] = "linear" if given.is_typed("Agent.epsilon_decay_period") else "constant"
    return {key: value for key, value in defaults.items() if given.values.get(key) is None}


def _as_recorded(
    config: Config, defaults: Mapping[str, Any], begun: Manifest
) -> tuple[dict[str, Any], list[str]]:
    """Returns the recorded values that take the place of defaults, and a note for each that differs."""
    # A config always binds its agent's name, and a release may have renamed that agent.
    bound = config.given.values.keys() - {"Agent.name"}
    changed = [key for key in changed_defaults(begun, config.agent.name) if key not in bound]
    new = {key: repr(value) for key, value in defaults.items()}
    new |= {key: config.bindings.get(key, "None") for key in changed}
    kept = {key: _recorded(begun, key) for key in new}
    notes = [
        f"This run began with {key} = {kept[key]!r}, and keeps it. New runs use {text}."
        for key, text in new.items()
        if text not in ("None", repr(kept[key]))
    ]
    return kept, notes


def _recorded(begun: Manifest, key: str) -> Any:
    text = begun.settings.get(key, "None")
    value: Any = Reference(text[1:]) if text.startswith("@") else BareWord(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text)
    return checked_value(Binding(key, value, "The run's manifest"))


def _unrecorded(config: Config, begun: Manifest) -> set[str]:
    """Returns the bindings of parts that a run has not recorded, and so did not read.

    It leaves out those that the user has made, so that a resume in which it would be read is refused.
    """
    dropped = {key for key in config.indirect if our_name(key.rpartition(".")[0])} - begun.settings.keys()
    if applied_indirect_bindings(begun):
        dropped -= config.given.deliberate
    if not config.agent.torso and "Agent.torso" not in begun.settings:
        dropped.add("Agent.torso")  # It had the network's own, which is also what None stands for.
    return dropped


def _convolutions(config: Config, spec: EnvironmentSpec) -> dict[str, Any]:
    """Returns the bindings that give convolutions to images that would get the MLP, such as those with channels."""
    gets_mlp = config.agent.network and not (has_torso(config, spec) or config.runner.behaviour_policy)
    if not gets_mlp or "Agent.torso" in config.given.values or image_axis(spec.observation_shape) is None:
        return {}
    torso = nature_torso_for(Reference(config.bindings["Agent.network"].strip("@()")))
    if torso and spec.observation_dtype != "uint8":
        raise UserError(
            f"Observations of shape {spec.observation_shape} look like images, but are {spec.observation_dtype}, so "
            "their scale is unknown. Log them as uint8, or bind Agent.torso: @NatureTorso if their values are 0 to "
            "255, None for an MLP, or a torso of your own."
        )
    return torso
