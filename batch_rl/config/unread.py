"""Finds the bindings that nothing reads, and refuses those that the user meant to have an effect."""

import dataclasses

from batch_rl.agents.exploration import epsilon_greedy
from batch_rl.config._catalog import SETTINGS, parameters, selector_of
from batch_rl.config._own_code import read_so_far
from batch_rl.config.settings import Config
from batch_rl.envs.gym import is_users_own
from batch_rl.errors import UserError
from batch_rl.storage.manifest import EnvironmentSpec, is_in_colour

_ADAM_ONLY = ("beta1", "beta2")
_RMSPROP_ONLY = ("decay", "momentum", "centered", "initial_scale")


def check_reads(config: Config, spec: EnvironmentSpec) -> Config:
    """Returns the config without the bindings of parts that nothing reads, and with a note on all that are unread.

    Call it inside `config.activated()`, once the network and the loss have been traced.
    """
    given = config.given
    users = {binding.name for binding in given.users}
    uncalled = config.indirect - config.agent.part_bindings.read - read_so_far(given.users)
    # An exploration or an environment runs only once the agent plays, and may call any of the user's configurables.
    if config.agent.exploration is not epsilon_greedy or is_users_own(spec):
        uncalled -= users
    unread = {key: reason for key in given.values if (reason := _why_idle(key, config, spec))}
    for key in sorted(uncalled & given.places.keys()):
        unread[key] = f"nothing in this run calls {key.rpartition('.')[0]} and leaves that argument to gin"
    by_reason: dict[str, list[str]] = {}
    for key, reason in unread.items():
        by_reason.setdefault(reason, []).append(key)
    notes = [f"Ignoring {', '.join(keys)}: {reason}." for reason, keys in by_reason.items()]
    config = without(config, set(uncalled - users))
    return dataclasses.replace(config, unread=unread, notes=(*config.notes, *notes))


def _why_idle(key: str, config: Config, spec: EnvironmentSpec) -> str | None:
    """Returns the reason why the other settings leave a bound parameter without effect, or None if they do not."""
    given, agent, optimizer = config.given, config.agent, config.optimizer
    owner, _, parameter = key.partition(".")
    if key == "Agent.torso":
        return "this agent has no network" if agent.torso and not agent.network else None
    if selector_of(key) not in config.bindings:
        kind = f"{'offline' if config.offline else 'online'} {agent.name}"
        return f"the {kind} agent has no such setting" if owner in SETTINGS else "this run began without it"
    if owner == "Optimizer" and optimizer.factory and parameter not in ("factory", "max_grad_norm"):
        return "Optimizer.factory builds the optimiser"
    is_constant = agent.epsilon_schedule == "constant" and not given.values.get("Agent.epsilon_schedule")
    if key == "Agent.epsilon_decay_period" and key in given.deliberate and is_constant:
        return "the first policy plays at a constant epsilon, unless Agent.epsilon_schedule = 'linear'"
    if given.values[key] == parameters(owner)[parameter].default:
        return None  # A saved config spells out every default.
    if owner == "Optimizer" and parameter in (_ADAM_ONLY if optimizer.name == "rmsprop" else _RMSPROP_ONLY):
        return f"{optimizer.name} has no such setting"
    if key in ("Agent.horizon_decay_period", "Agent.reward_gap_share") and not agent.first_update_horizon:
        return "Agent.first_update_horizon is not set"
    if key == "Agent.max_priority" and agent.replay_scheme != "prioritized":
        return "Agent.replay_scheme is not 'prioritized'"
    if parameter == "hidden_sizes" and has_torso(config, spec):
        return "this run has another torso than that MLP"
    return None


def has_torso(config: Config, spec: EnvironmentSpec) -> bool:
    """Whether the network has another torso than its MLP. `Network` gives plain uint8 frames one by itself."""
    frames = len(spec.observation_shape) == 2 or is_in_colour(spec)
    return bool(config.agent.torso) or (frames and spec.observation_dtype == "uint8")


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


def refuse_unread(*configs: Config) -> None:
    """Refuses a binding of the user's that none of these configs reads. They are results of `check_reads`.

    It lets through the settings in a gin file, since one file can serve online and offline runs, and since a later
    file may choose another optimiser. It also lets a run resume with the command that began it.
    """
    if any(config.resumes or config.runner.behaviour_policy for config in configs):
        return
    given = configs[0].given
    for key, reason in configs[0].unread.items():
        meant = key in given.deliberate and (given.is_typed(key) or key.partition(".")[0] not in SETTINGS)
        if meant and all(key in config.unread or key not in config.given.places for config in configs):
            place = given.places[key]
            raise UserError(f"{place}: {key} would have no effect: {reason}. Remove that binding.")
