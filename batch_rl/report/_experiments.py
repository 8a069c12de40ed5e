"""Groups runs into experiments, whose runs differ only in game and seed, and labels each by what sets it apart."""

import collections
import os
import re
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from anyascii import anyascii

from batch_rl.console.wording import plain
from batch_rl.report._runs import RunSummary, group_by, sticky_word
from batch_rl.runs.experiment import experiment_settings
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.migrations import is_of_an_earlier_release
from batch_rl.storage.provenance import FirstWeights, Original

Facts = dict[str, str]

_ATARI_FIELDS = ("frame_skip", "observation_shape", "stack_size", "max_episode_steps", "mode", "difficulty")
_EVALUATION_SETTINGS = ("Agent.epsilon_eval", "Runner.eval_noop_max")
_NOT_FACTS = (
    "Runner.seed",
    "Agent.name",
    "OfflineData.subset",
    "Environment.game_name",
    "Environment.gym_id",
)
# An agent's name says nothing of these, so a label has them wherever they vary.
_CONDITIONS = ("subset", "data", "played by", "sticky actions", "fine-tuned", "derived")
# When many settings differ, these say the most.
_TELLING = ("Agent.network", "Agent.loss", "Agent.torso", "Optimizer.name")
# Up to version 0.2, the runs of these configs took the name of the agent that they build on. These settings mark them.
_RENAMED = {
    "expert": {"Agent.name": "'dqn'", "Agent.network": "@DuelingNetwork", "Agent.loss": "@advantage_loss"},
    "rainbow": {"Agent.name": "'c51'", "Agent.update_horizon": "3", "Agent.replay_scheme": "'prioritized'"},
}
_FEW = 3  # If no more settings than this differ, a label has them all.


class Experiment(NamedTuple):
    label: str
    runs: list[RunSummary]
    facts: Facts  # What all of its runs have in common.


def find_experiments(runs: Sequence[RunSummary], by_length: bool) -> list[Experiment]:
    """Returns the experiments among `runs`, in the order of their labels.

    `by_length` says that a run's score depends on how long the run is, so that only seeds of one length are alike.
    """
    facts = {run: _facts(run) for run in runs}
    # A run with no shard yet does not record its parents, and a repaired one may not know who played its data. Such
    # a run goes with the others in its folder that have its settings.
    vague = [run for run in runs if not run.manifest.iterations or (run.data and not run.manifest.data_runs)]
    models = {_setup(run): run for run in runs if run not in vague} if vague else {}
    facts |= {run: facts[models.get(_setup(run), run)] for run in vague}
    groups = group_by(runs, lambda run: frozenset(facts[run].items())).values()
    found = [part for group in groups for part in _split(Experiment("", group, facts[group[0]]))]
    for name in ("data", "from", "Runner.num_iterations") if by_length else ("data", "from"):
        found = [part for experiment in found for part in _split_unlike(experiment, name)]
    for experiment in found:
        known = [_circumstances(run) for run in experiment.runs if run not in vague]
        for name in ("data", "from", "Runner.num_iterations"):
            if len(values := {one.get(name) for one in known}) == 1 and (value := values.pop()):
                experiment.facts[name] = value
    labelled = [
        experiment._replace(label=label) for experiment, label in zip(found, _labels(found), strict=True)
    ]
    return sorted(labelled, key=lambda experiment: _natural_order(experiment.label))


def varying(facts: Sequence[Facts]) -> list[str]:
    """The names of the facts that are not the same in all."""
    names = dict.fromkeys(name for one in facts for name in one)
    return [name for name in names if len({one.get(name) for one in facts}) > 1]


def _facts(run: RunSummary) -> Facts:
    """Everything that must agree for two runs to be averaged."""
    manifest, spec = run.manifest, run.manifest.environment
    facts = {"agent": _agent_name(manifest), "training": "offline" if run.offline else "online"}
    if run.data:
        facts["subset"] = run.data.subset
        facts["played by"] = " and ".join(sorted({entry.agent for entry in manifest.data_runs}))
    if manifest.parent(FirstWeights):
        facts["fine-tuned"] = "yes"
    if manifest.parent(Original):
        facts["derived"] = "yes"
    if spec.kind == "atari":  # Elsewhere these come with the game.
        facts["sticky actions"] = sticky_word(spec.sticky_probability)
        facts |= {f"Environment.{name}": str(getattr(spec, name)) for name in (*_ATARI_FIELDS, "noop_max")}
        facts["Environment.full_action_space"] = manifest.settings.get(
            "Environment.full_action_space", "False"
        )
    settings = experiment_settings(manifest)
    settings |= {name: manifest.settings[name] for name in _EVALUATION_SETTINGS if name in manifest.settings}
    if settings.get("Runner.eval_noop_max") in ("0", "None"):
        del settings["Runner.eval_noop_max"]  # It changes nothing, and need not lengthen a label.
    if _is_frozen(run):
        settings["Runner.behaviour_policy"] = "frozen"  # Each game and seed has a file of its own.
    return facts | {name: value for name, value in settings.items() if name not in _NOT_FACTS}


def _agent_name(manifest: Manifest) -> str:
    is_old = (
        manifest.shards and manifest.platforms and is_of_an_earlier_release(manifest.platform_of(0).versions)
    )
    names = _RENAMED if is_old else {}
    return next((name for name in names if names[name].items() <= manifest.settings.items()), manifest.agent)


def _is_frozen(run: RunSummary) -> bool:
    return run.manifest.settings.get("Runner.behaviour_policy", "None") != "None"


def _setup(run: RunSummary) -> Hashable:
    settings = {name: v for name, v in experiment_settings(run.manifest).items() if name != "Runner.seed"}
    return run.places.folder, frozenset(settings.items())


def _circumstances(run: RunSummary) -> Facts:
    """What may vary within an experiment, such as a run's length, but tells two runs of one game and seed apart."""
    manifest = run.manifest
    ignored = (*_NOT_FACTS, "Runner.behaviour_policy")
    return {
        "data": run.data_name,
        "from": run.places.first_policy,
        "folder": run.places.folder,
        "data runs": str(len(manifest.data_runs)),
        **{name: value for name, value in manifest.settings.items() if name not in ignored},
        **{f"code:{module}": checksum for module, checksum in manifest.last_platform.code.items()},
    }


def _split(experiment: Experiment) -> list[Experiment]:
    """Splits an experiment that has some game and seed twice, by a circumstance in which those two differ."""
    runs = experiment.runs
    if not (twins := [group for group in group_by(runs, _game_and_seed).values() if len(group) > 1]):
        return [experiment]
    known = {run: _circumstances(run) for run in runs}
    if not (names := [name for group in twins for name in varying([known[run] for run in group])]):
        return [experiment]
    options = {name: list(group_by(runs, _getter(known, name)).values()) for name in dict.fromkeys(names)}

    def rank(name: str) -> tuple[bool, int, int, bool]:
        """Other data or first weights always count. Then comes what parts the most twins, into the fewest groups."""
        distinct = sum(len(set(map(_game_and_seed, part))) for part in options[name])
        return name not in ("data", "from"), -distinct, len(options[name]), name != "folder"

    chosen = min(options, key=rank)
    parts = options[chosen]
    # A setting that is the same within each part, and differs between them, says more than a folder's name.
    unsteady = {name for part in parts for name in varying([known[run] for run in part])}
    telling = [n for n in varying([known[part[0]] for part in parts]) if n not in unsteady and n != "folder"]
    return [
        smaller
        for part in parts
        for smaller in _split(
            Experiment(
                "", part, experiment.facts | {n: known[part[0]].get(n, "") for n in telling or [chosen]}
            )
        )
    ]


def _split_unlike(experiment: Experiment, name: str) -> list[Experiment]:
    """Splits an experiment by a circumstance, if the seeds of some game differ in it.

    A run that does not record the circumstance goes with the most of the others.
    """
    values = {run: _circumstances(run).get(name, "") for run in experiment.runs}
    known = [run for run in experiment.runs if values[run]]
    if not any(_differ(seeds, name, values) for seeds in group_by(known, lambda run: run.game).values()):
        return [experiment]
    usual = statistics.mode(values[run] for run in known)
    parts = group_by(experiment.runs, lambda run: values[run] or usual)
    return [Experiment("", runs, experiment.facts | {name: value}) for value, runs in parts.items()]


def _differ(seeds: Sequence[RunSummary], name: str, values: Mapping[RunSummary, str]) -> bool:
    if name == "Runner.num_iterations":  # A frozen policy plays as well in its first as in its last.
        return len({values[run] for run in seeds if not _is_frozen(run)}) > 1
    if name == "data" and len({run.manifest.data_checksums for run in seeds}) == 1:
        return False
    # Only the last name of a path counts, since data moves between disks. That name may hold the seed, as `data2` does.
    names = {run: " and ".join(map(os.path.basename, values[run].split(" and "))) for run in seeds}
    unseeded = {re.sub(rf"(?<!\d){run.manifest.seed}$", "", names[run]) for run in seeds}
    return len(set(names.values())) > 1 and len(unseeded) > 1


def _game_and_seed(run: RunSummary) -> tuple[str, int | None]:
    return run.game, run.manifest.seed


def _getter(known: dict[RunSummary, Facts], name: str) -> Callable[[RunSummary], str | None]:
    return lambda run: known[run].get(name)


def _labels(experiments: Sequence[Experiment]) -> list[str]:
    """Each label is the agent's name, and then what differs from the other experiments with that name."""
    everyone = [experiment.facts for experiment in experiments]
    kinds = group_by(everyone, lambda facts: facts["training"])
    namesakes = group_by(everyone, lambda facts: (facts["training"], facts["agent"]))
    telling = {key: _telling_names(group) for key, group in namesakes.items()}
    sticky = {facts["sticky actions"] for facts in everyone if "sticky actions" in facts}
    labels = []
    for facts in everyone:
        kind, agent = facts["training"], facts["agent"]
        conditions = [
            name for name in varying(kinds[kind]) if name in _CONDITIONS and name != "sticky actions"
        ]
        conditions += ["sticky actions"] if len(sticky) > 1 else []
        names = list(dict.fromkeys([*conditions, *telling[kind, agent]]))
        words = [_phrase(name, facts[name], names) for name in names if facts.get(name)]
        title = f"online {agent}" if kind == "online" and len(kinds) > 1 else agent
        labels.append(plain(", ".join([title, *words])))
    seen: collections.Counter[str] = collections.Counter()
    for place, label in enumerate(
        labels
    ):  # Users' names can make two labels the same, also once spelt in ASCII.
        seen[anyascii(label)] += 1
        labels[place] = label if (count := seen[anyascii(label)]) == 1 else f"{label} ({count})"
    return labels


def _telling_names(group: Sequence[Facts]) -> list[str]:
    """The facts that differ within a group or, if they are many, just enough of them to tell all apart."""
    names = varying(group)
    if len(names) <= _FEW:
        return names

    def kinds(chosen: Sequence[str]) -> int:
        return len({tuple(facts.get(name) for name in chosen) for facts in group})

    chosen = [name for name in names if name in _CONDITIONS]
    while kinds(chosen) < len(group):
        gains = {name: kinds([*chosen, name]) for name in names}
        in_all = {name: all(name in facts for facts in group) for name in names}
        chosen.append(max(names, key=lambda name: (gains[name], in_all[name], name in _TELLING)))
    return chosen


def _phrase(name: str, value: str, shown: Sequence[str]) -> str:
    """Words a fact as briefly as stays clear, as in "minq_weight=4.0" for the binding `cql_loss.minq_weight`."""
    if name in ("fine-tuned", "derived"):
        return name
    short = name.rpartition(".")[2]
    if short == "name" or name.startswith("code:") or sum(n.endswith(f".{short}") for n in shown) > 1:
        short = name
    value = value.strip("'@")
    return f"{short} {value}" if " " in name else f"{short}={value}"


def _natural_order(label: str) -> list[tuple[str, float]]:
    """Sorts "weight=4" before "weight=10", and "rate=5e-05" before "rate=0.001"."""
    parts = re.split(r"(\d+\.?\d*(?:e[-+]?\d+)?)", label)
    return [(text, float(number)) for text, number in zip(parts[::2], [*parts[1::2], "-1"], strict=True)]
