"""Turns the JSON of formats 1 and 2 into that of the current format. No other module knows an older one.

A file is upgraded in memory each time that it is read. Only a command that adds to a run writes its manifest anew,
in one atomic step, and no command rewrites a shard, a policy or a checkpoint. So a run may hold files of several
formats, and a crash has no half-done migration to leave behind.

Format 1 is version 0.1's. Format 2, of version 0.2, has the same layout with more optional keys. Both keep a flat
`platform` with each shard, in which they hide the protocol and the parents too. An offline run keeps them in `source`.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batch_rl.errors import UserError

if TYPE_CHECKING:
    from batch_rl.storage.manifest import Manifest

FORMAT = 3

Fields = dict[str, Any]

_MACHINE = ("cpu", "cores", "device", "compute_path", "precision", "deterministic")
_NOT_OF_THE_PLATFORM = ("protocol", "parents", "derived", "behaviour_policy", "policy")
# The settings that a run's record may lack, with the values that such a run had. Each group belongs to the runs that
# record its key: all that train, the online ones, and those with a replay buffer. A new setting gets an entry here.
_LATER_SETTINGS = {
    "Optimizer.name": {
        "Runner.precision": "None",
        "Runner.deterministic": "None",
        "Runner.command_buffers": "False",
        "Runner.num_threads": "None",
        "Runner.device_replay_gb": "None",
        "Environment.full_action_space": "None",
        "Environment.mode": "None",
        "Environment.difficulty": "None",
        "Environment.sticky_probability": "None",
        "Environment.noop_max": "None",
        "Agent.augment": "None",
        "Optimizer.weight_decay": "None",
        "Optimizer.max_grad_norm": "None",
        "Optimizer.factory": "None",
    },
    "Runner.num_envs": {
        "Environment.terminal_on_life_loss": "False",
        "Agent.epsilon_schedule": "None",
        "Agent.offline_share": "0.0",
    },
    "Agent.replay_capacity": {
        "Agent.first_update_horizon": "None",
        "Agent.horizon_decay_period": "250000",
        "Agent.reward_gap_share": "0.0",
        "Agent.max_priority": "None",
    },
}
_OPTIMIZER = ("Optimizer.name", "Optimizer.learning_rate", "Optimizer.eps", "Optimizer.max_grad_norm")
_ROLLOUTS = ("Agent.replay_scheme", "Agent.batch_size", "Agent.min_replay_history")
# The defaults that have changed since version 0.1 or 0.2, by what a run called its agent and what its config does now.
_CHANGED_DEFAULTS = {
    ("bcq", "bcq"): ("Agent.target_update_period",),  # It was DQN's in version 0.1.
    ("c51", "rainbow"): ("Agent.name", "Agent.update_horizon", "Agent.replay_scheme", *_OPTIMIZER),
    # A config that bound one of its parts was a user's own agent, and so had DQN's defaults.
    ("pqn", "pqn"): ("Agent.network", "Agent.loss", *_ROLLOUTS, *_OPTIMIZER),
}
# Up to version 0.2, the runs of these configs took the name of the agent that they build on. These settings mark them.
_RENAMED = {
    "expert": {"Agent.name": "'dqn'", "Agent.network": "@DuelingNetwork", "Agent.loss": "@advantage_loss"},
    "rainbow": {"Agent.name": "'c51'", "Agent.update_horizon": "3", "Agent.replay_scheme": "'prioritized'"},
}


def upgrade_manifest(fields: Fields) -> Fields:
    """Returns a manifest's fields in the current format."""
    fields = {**fields, "settings": with_later_settings(fields["settings"])}
    if fields["format_version"] == FORMAT:
        return fields
    source = fields["source"]
    if source:
        platforms = {change["first_iteration"]: change["platform"] for change in source.get("platforms", ())}
    else:
        platforms = {shard["index"]: shard["platform"] for shard in fields["shards"]}
    # Every iteration repeated the facts of the whole run. The newest mention is the fullest.
    facts = {key: value for platform in platforms.values() for key, value in dict(platform).items()}
    data = source or facts.get("parents", {}).get("data")
    by_python = "a Python policy played" in facts.get("protocol", "")
    return {
        **fields,
        "environment": _environment(fields["environment"]),
        "agent": str(fields["agent"]),
        "offline": bool(source),
        "protocol": facts.get("protocol"),
        "parents": _parents(facts, data),
        "fixed_data": data and _fixed_data(data),
        "python_policy": facts.get("policy", {}) if by_python else None,
        "cut_short": _shards_cut_short(fields),
        "platforms": _changes(platforms),
    }


def upgrade_record(fields: Fields) -> Fields:
    """Returns the record of a policy or a checkpoint in the current format."""
    if fields["format_version"] == FORMAT:
        return fields
    if "config" in fields:  # A policy.
        environment = _environment(fields["environment"])
        return {**fields, "environment": environment, "config_text": fields["config"], "cut_short": True}
    return {
        **fields,
        "platform": _platform(fields.get("platform", {})),
        # Their keys were sorted, so each line of metrics was a list of pairs.
        "metrics": dict(fields.get("metrics", ())),
        "earlier_metrics": [dict(line) for line in fields.get("earlier_metrics", ())],
    }


def check_version(version: object, path: Path) -> None:
    if version not in range(1, FORMAT + 1):
        raise UserError(
            f"{path} has format version {version}, and this batch_rl reads up to version {FORMAT}. Upgrade batch_rl."
        )


def with_later_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Adds the settings that a run's release did not record. Each goes first in its class, so the last stays last."""
    groups = [group for key, group in _LATER_SETTINGS.items() if key in settings]
    missing = {name: value for group in groups for name, value in group.items() if name not in settings}
    if not missing:
        return dict(settings)
    places = {name.rpartition(".")[0]: place for place, name in enumerate(settings)}
    return dict(
        sorted({**missing, **settings}.items(), key=lambda item: places.get(item[0].rpartition(".")[0], -1))
    )


def changed_defaults(begun: "Manifest", agent: str) -> list[str]:
    """Returns the recorded settings whose default for this agent is not the one that the run began with."""
    changed = _CHANGED_DEFAULTS.get((begun.agent, agent), ()) if _began_in_an_earlier_release(begun) else ()
    return [name for name in changed if name in begun.settings]


def agent_name(manifest: "Manifest") -> str:
    """Returns the name that a new run of this run's config would give its agent."""
    is_old = manifest.shards and manifest.platforms and _began_in_an_earlier_release(manifest)
    names = (
        name for name, marks in _RENAMED.items() if is_old and marks.items() <= manifest.settings.items()
    )
    return next(names, manifest.agent)


def applied_indirect_bindings(begun: "Manifest") -> bool:
    """Whether a binding of a shipped part reached the calls that the user's own code made, when the run began."""
    return not _began_in_an_earlier_release(begun)


def _is_of_an_earlier_release(versions: Mapping[str, str]) -> bool:
    """Whether version 0.1 or 0.2 may have run with these library versions. A rebuilt manifest knows none."""
    return versions.get("batch_rl", "unknown").startswith(("0.1.", "0.2.", "unknown"))


def lacks_running_checksums(run: "Manifest", shard: int) -> bool:
    """Whether the release that wrote this shard left them out of its sidecar."""
    return _is_of_an_earlier_release(run.platform_of(shard).versions)


def _began_in_an_earlier_release(begun: "Manifest") -> bool:
    return _is_of_an_earlier_release(begun.platform_of(0).versions)


def _environment(old: Fields) -> Fields:
    """`custom_environment` stored whatever it was given for these."""
    return {**old, "game": str(old["game"]), "clip_rewards": bool(old["clip_rewards"])}


def _parents(facts: Fields, data: Fields | None) -> list[Fields]:
    parents = []
    if weights := facts.get("parents", {}).get("weights"):
        parents.append({"role": "first_weights", **weights})
    elif data and data.get("initial_weights"):
        parents.append({"role": "first_weights", "path": data["initial_weights"]})
    if "behaviour_policy" in facts:
        parents.append({"role": "player", "checksum": facts["behaviour_policy"]})
    for run in data["runs"] if data else ():
        parents.append({"role": "data", "checksum": run["fingerprint"], **run})
    if derived := facts.get("derived"):
        parents.append({"role": "original", "checksum": derived["source"], **derived})
    return parents


def _fixed_data(old: Fields) -> Fields:
    return {"several_games": "played_game_return" in old, "played_game_return": old["mean_return"], **old}


def _shards_cut_short(fields: Fields) -> int:
    """Versions 0.1 and 0.2 ended a fixed policy's shards as they did a learner's, with episodes under way."""
    settings = fields["settings"]
    if settings.get("Runner.behaviour_policy", "None") == "None" and settings.get("Agent.network") != "None":
        return 0
    earlier = (shard["index"] for shard in fields["shards"] if _is_of_an_earlier_release(shard["platform"]))
    return max(earlier, default=-1) + 1


def _changes(platforms: Mapping[int, Fields]) -> list[Fields]:
    starts = ({"first_iteration": first, "platform": _platform(old)} for first, old in platforms.items())
    changes = [next(same) for _, same in itertools.groupby(starts, lambda start: start["platform"])]
    return list(itertools.dropwhile(lambda change: not change["platform"], changes))


def _platform(old: Fields) -> Fields:
    new: Fields = {}
    for key, value in old.items():
        if key in _MACHINE:
            new[key] = value
        elif key.startswith("code:"):
            new.setdefault("code", {})[key.removeprefix("code:")] = value
        elif key not in _NOT_OF_THE_PLATFORM:
            new.setdefault("versions", {})[key] = value
    if new.get("device", "cpu") != "cpu":
        new.setdefault("precision", "default")  # Version 0.1 left it to JAX.
    return new
