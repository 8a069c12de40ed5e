"""Finds the bindings that nothing reads, and refuses those that the user meant to have an effect."""

import dataclasses

from batch_rl.agents.exploration import epsilon_greedy
from batch_rl.config._catalog import SETTINGS, selector_of
from batch_rl.config._own_code import read_so_far
from batch_rl.config.settings import Config
from batch_rl.envs.gym import is_users_own
from batch_rl.errors import UserError
from batch_rl.storage.manifest import EnvironmentSpec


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
    unread = config.unread | {
        key: f"nothing in this run calls {key.rpartition('.')[0]} and leaves that argument to gin"
        for key in sorted(uncalled & given.places.keys())
    }
    by_reason: dict[str, list[str]] = {}
    for key, reason in unread.items():
        by_reason.setdefault(reason, []).append(key)
    notes = [f"Ignoring {', '.join(keys)}: {reason}." for reason, keys in by_reason.items()]
    config = without(config, set(uncalled - users))
    return dataclasses.replace(config, unread=unread, notes=(*config.notes, *notes))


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
            raise UserError(
                f"{given.places[key]}: {key} would have no effect: {reason}. Remove that binding."
            )
