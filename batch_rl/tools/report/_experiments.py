"""Groups runs into experiments, whose runs differ only in game and seed, and labels each by what sets it apart."""

import collections
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from batch_rl.runs.experiment import experiment_settings
from batch_rl.system.wording import on_or_off, plain
from batch_rl.tools.report._runs import RunSummary

Facts = dict[str, str]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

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
_CONDITIONS = ("subset", "played by", "sticky actions", "fine-tuned")
# When many settings differ, these say the most.
_TELLING = ("Agent.network", "Agent.loss", "Agent.torso", "Optimizer.name")
# Folders tell runs apart only where nothing else does: the data's, the first policy's, and then the runs' own.
_PLACES = ("data", "from", "folder")
_FEW = 3  # If no more settings than this differ, a label has them all.


class Experiment(NamedTuple):
    label: str
    runs: list[RunSummary]
    facts: Facts  # What all of its runs have in common.


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def find_experiments(runs: Sequence[RunSummary]) -> list[Experiment]:
    """The experiments among `runs`, in the order of their labels."""
    groups = group_by(runs, lambda run: frozenset(_facts(run).items())).values()
    found = [part for group in groups for part in _split(Experiment("", group, _facts(group[0])))]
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
    facts = {"agent": manifest.agent, "training": "offline" if run.offline else "online"}
    if run.data:
        facts["subset"] = run.data["subset"]
        facts["played by"] = " and ".join(sorted({entry["agent"] for entry in run.data["runs"]}))
    if manifest.parents.get("weights") or run.data.get("initial_weights"):
        facts["fine-tuned"] = "yes"
    if spec.kind == "atari":  # Elsewhere these come with the game.
        sticky = spec.sticky_probability
        facts["sticky actions"] = on_or_off(sticky) if sticky in (0, 0.25) else str(sticky)
        facts |= {f"Environment.{name}": str(getattr(spec, name)) for name in (*_ATARI_FIELDS, "noop_max")}
        facts["Environment.full_action_space"] = manifest.settings.get(
            "Environment.full_action_space", "False"
        )
    settings = experiment_settings(manifest)
    settings |= {name: manifest.settings[name] for name in _EVALUATION_SETTINGS if name in manifest.settings}
    if settings.get("Runner.behaviour_policy", "None") != "None":
        settings["Runner.behaviour_policy"] = "frozen"  # Each game and seed has a file of its own.
    return facts | {name: value for name, value in settings.items() if name not in _NOT_FACTS}


def _circumstances(run: RunSummary) -> Facts:
    """What may vary within an experiment, such as a run's length, but tells two runs of one game and seed apart."""
    manifest = run.manifest
    platform = manifest.stretches()[-1].platform if manifest.stretches() else {}
    data_paths = sorted({_family(entry["path"], run.game) for entry in run.data.get("runs", ())})
    began_from = manifest.parents.get("weights", {}).get("path") or run.data.get("initial_weights")
    return {
        **{name: value for name, value in manifest.settings.items() if name not in _NOT_FACTS},
        "data": " and ".join(data_paths),
        "data runs": str(len(run.data.get("runs", ()))),
        "from": _family(began_from, run.game) if began_from else "",
        **{name: value for name, value in platform.items() if name.startswith("code:")},
        "folder": _family(run.folder.root, run.game),
    }


def _family(path: str | Path, game: str) -> str:
    """The folder that holds a run's experiment: ROOT for ROOT/GAME/SEED, and otherwise the run's parent."""
    path = Path(path)
    named = (parent for parent in (path, *path.parents[:3]) if parent.name == game.replace("/", "_"))
    return str(next(named, path).parent)


def _split(experiment: Experiment) -> list[Experiment]:
    """Splits an experiment that has some game and seed twice, by a circumstance in which those two differ."""
    for twins in group_by(experiment.runs, lambda run: (run.game, run.manifest.seed)).values():
        if len(twins) > 1 and (names := varying([_circumstances(run) for run in twins])):
            break
    else:
        return [experiment]
    name = min(names, key=lambda name: _PLACES.index(name) if name in _PLACES else -1)
    parts = group_by(experiment.runs, lambda run: _circumstances(run).get(name, ""))
    return [
        part
        for value, runs in parts.items()
        for part in _split(Experiment("", runs, {**experiment.facts, name: value}))
    ]


def _labels(experiments: Sequence[Experiment]) -> list[str]:
    """Each label is the agent's name, and then what differs from the other experiments with that name."""
    everyone = [experiment.facts for experiment in experiments]
    kinds = group_by(everyone, lambda facts: facts["training"])
    namesakes = group_by(everyone, lambda facts: (facts["training"], facts["agent"]))
    telling = {key: _telling_names(group) for key, group in namesakes.items()}
    labels = []
    for facts in everyone:
        kind, agent = facts["training"], facts["agent"]
        conditions = [name for name in varying(kinds[kind]) if name in _CONDITIONS]
        names = list(dict.fromkeys([*conditions, *telling[kind, agent]]))
        words = [_phrase(name, facts[name], names, everyone) for name in names if facts.get(name)]
        title = f"online {agent}" if kind == "online" and len(kinds) > 1 else agent
        labels.append(plain(", ".join([title, *words])))
    seen: collections.Counter[str] = collections.Counter()
    for place, label in enumerate(labels):  # Names that users chose can make any two labels the same.
        seen[label] += 1
        labels[place] = label if seen[label] == 1 else f"{label} ({seen[label]})"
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
        chosen.append(max(names, key=lambda name: (gains[name], name in _TELLING, in_all[name])))
    return chosen


def _phrase(name: str, value: str, shown: Sequence[str], everyone: Sequence[Facts]) -> str:
    """Words a fact as briefly as stays clear, as in "minq_weight=4.0" for the binding `cql_loss.minq_weight`."""
    if name == "fine-tuned":
        return name
    if name in _PLACES:
        paths = [facts[name] for facts in everyone if os.path.isabs(facts.get(name, ""))]
        shared = os.path.commonpath([os.path.dirname(path) for path in paths]) if paths else ""
        value = value.replace(os.path.join(shared, ""), "") if len(shared) > 1 else value
    short = name.rpartition(".")[2]
    if short == "name" or name.startswith("code:") or sum(n.endswith(f".{short}") for n in shown) > 1:
        short = name
    value = value.strip("'@")
    return f"{short} {value}" if " " in name else f"{short}={value}"


def _natural_order(label: str) -> list[tuple[str, float]]:
    """Sorts "weight=4" before "weight=10", and "rate=5e-05" before "rate=0.001"."""
    parts = re.split(r"(\d+\.?\d*(?:e[-+]?\d+)?)", label)
    return [(text, float(number)) for text, number in zip(parts[::2], [*parts[1::2], "-1"], strict=True)]
