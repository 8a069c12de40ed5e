"""Groups runs into experiments, whose runs differ only in game and seed, and labels each by what sets it apart.

The runs of an experiment must agree in all their *facts*. They may differ in their *circumstances*, such as their
data or their length, unless that shows that two of them are not seeds of one thing.
"""

import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from anyascii import anyascii

from batch_rl.console.wording import plain
from batch_rl.report._runs import RunSummary, group_by, sticky_word
from batch_rl.runs.experiment import Facts, experiment_settings, varying
from batch_rl.storage.migrations import agent_name
from batch_rl.storage.provenance import FirstWeights, Original, Player

_ATARI_FIELDS = ("frame_skip", "observation_shape", "stack_size", "max_episode_steps", "mode", "difficulty")
_EVALUATION_SETTINGS = ("Agent.epsilon_eval", "Runner.eval_noop_max")
_GAME_AND_SEED = ("Environment.game_name", "Environment.gym_id", "Runner.seed")
_NOT_FACTS = (*_GAME_AND_SEED, "Agent.name", "OfflineData.subset")  # The last two are facts by other names.
_PARENTS = ("data", "from")  # The circumstances that name a run's fixed data and its first weights.
_STICKY = "sticky actions"
_LENGTH = "Runner.num_iterations"
_PLAYER = "Runner.behaviour_policy"
# An agent's name says nothing of these, so a label has them wherever they vary.
_CONDITIONS = ("subset", "data", "played by", _STICKY, "fine-tuned", "derived")
# When many settings differ, these say the most.
_TELLING = ("Agent.network", "Agent.loss", "Agent.torso", "Optimizer.name")
_FEW = 3  # If no more settings than this differ, a label has them all.

_Circumstances = Mapping[RunSummary, Facts]


class Experiment(NamedTuple):
    runs: list[RunSummary]
    facts: Facts
    label: str = ""


def find_experiments(runs: Sequence[RunSummary], by_length: bool) -> list[Experiment]:
    """Returns the experiments among `runs`, in the order of their labels.

    `by_length` says that a run's score depends on how long the run is, so that only seeds of one length are alike.
    """
    # A run that does not record its parents is taken for one that does, from its folder and with its settings.
    models = {_setup(run): run for run in runs if _knows_its_parents(run)}
    model = {run: run if _knows_its_parents(run) else models.get(_setup(run), run) for run in runs}
    facts = {run: _facts(model[run]) for run in runs}
    known = {run: _circumstances(run, model[run]) for run in runs}
    groups = group_by(runs, lambda run: frozenset(facts[run].items())).values()
    found = [part for group in groups for part in _split(group, facts[group[0]], known, by_length)]
    labels = _labels([experiment.facts for experiment in found])
    labelled = (experiment._replace(label=label) for experiment, label in zip(found, labels, strict=True))
    return sorted(labelled, key=lambda experiment: _natural_order(experiment.label))


def _knows_its_parents(run: RunSummary) -> bool:
    """An older run records none until its first iteration ends, and a repaired one may have lost its data's."""
    return run.manifest.iterations > 0 and bool(run.manifest.data_runs or not run.data)


def _setup(run: RunSummary) -> Hashable:
    settings = {name: v for name, v in experiment_settings(run.manifest).items() if name != "Runner.seed"}
    return run.places.folder, frozenset(settings.items())


def _facts(run: RunSummary) -> Facts:
    manifest, spec = run.manifest, run.manifest.environment
    facts = {"agent": agent_name(manifest), "training": "offline" if run.offline else "online"}
    if run.data:
        facts["subset"] = run.data.subset
        facts["played by"] = " and ".join(sorted({parent.agent for parent in manifest.data_runs}))
    if manifest.parent(FirstWeights):
        facts["fine-tuned"] = "yes"
    if manifest.parent(Original):
        facts["derived"] = "yes"
    if spec.kind == "atari":  # Elsewhere these come with the game.
        facts[_STICKY] = sticky_word(spec.sticky_probability)
        facts |= {f"Environment.{name}": str(getattr(spec, name)) for name in (*_ATARI_FIELDS, "noop_max")}
        name = "Environment.full_action_space"
        facts[name] = str(manifest.settings.get(name) == "True")
    settings = experiment_settings(manifest)
    settings |= {name: manifest.settings[name] for name in _EVALUATION_SETTINGS if name in manifest.settings}
    if settings.get("Runner.eval_noop_max") == "0":
        del settings["Runner.eval_noop_max"]  # It changes nothing, and need not lengthen a label.
    settings = {name: value for name, value in settings.items() if value != "None"}  # Nor need what is unset.
    if _is_frozen(run):
        settings[_PLAYER] = "frozen"  # Each game and seed has a file of its own.
    return facts | {name: value for name, value in settings.items() if name not in _NOT_FACTS}


def _is_frozen(run: RunSummary) -> bool:
    return run.manifest.settings.get(_PLAYER, "None") != "None"


def _circumstances(run: RunSummary, model: RunSummary) -> Facts:
    """Returns a run's circumstances, with the parents of its `model`."""
    manifest = run.manifest
    policy = model.manifest.parent(Player) or model.manifest.parent(FirstWeights)
    return {
        "data": model.places.data,
        "from": model.places.first_policy,
        "folder": run.places.folder,
        "data runs": str(len(model.manifest.data_runs)),
        "policy of iteration": str(policy.iteration) if policy and policy.iteration is not None else "",
        **{name: value for name, value in manifest.settings.items() if name not in (*_NOT_FACTS, _PLAYER)},
        **{f"code:{module}": checksum for module, checksum in manifest.last_platform.code.items()},
    }


def _split(
    runs: list[RunSummary], facts: Facts, known: _Circumstances, by_length: bool
) -> Iterator[Experiment]:
    """Yields the experiments among runs of the same facts. The circumstances that part them become facts too."""
    if names := _between_twins(runs, known) or _between_seeds(runs, known, by_length):
        for part in group_by(runs, lambda run: tuple(map(known[run].get, names))).values():
            own = {name: known[part[0]].get(name, "") for name in names}
            yield from _split(part, facts | own, known, by_length)
    else:
        unlike, first = varying([known[run] for run in runs]), known[runs[0]]
        shared = (name for name in (*_PARENTS, _LENGTH) if first.get(name) and name not in unlike)
        yield Experiment(runs, facts | {name: first[name] for name in shared})


def _between_twins(runs: Sequence[RunSummary], known: _Circumstances) -> list[str]:
    """Returns the circumstances that best part the runs that have the same game and seed, if there are any."""
    twins = group_by(runs, _game_and_seed).values()
    names = dict.fromkeys(name for same in twins for name in varying([known[run] for run in same]))
    if not names:
        return []

    def parts_by(name: str) -> list[list[RunSummary]]:
        return list(group_by(runs, lambda run: known[run].get(name)).values())

    def rank(name: str) -> tuple[bool, int, int, bool]:
        """Other parents always count. Then comes what parts the most twins, into the fewest groups."""
        parts = parts_by(name)
        distinct = sum(len(set(map(_game_and_seed, part))) for part in parts)
        return name not in _PARENTS, -distinct, len(parts), name != "folder"

    parts = parts_by(min(names, key=rank))
    # Whatever is the same within each part, and differs between them, says more than a folder's name.
    unsteady = {"folder", *(name for part in parts for name in varying([known[run] for run in part]))}
    between = varying([known[part[0]] for part in parts])
    return [name for name in between if name not in unsteady] or ["folder"]


def _game_and_seed(run: RunSummary) -> tuple[str, int | None]:
    return run.game, run.manifest.seed


def _between_seeds(runs: Sequence[RunSummary], known: _Circumstances, by_length: bool) -> list[str]:
    """Returns the first circumstance in which the seeds of some game are too unlike to be averaged, if any."""
    games = group_by(runs, lambda run: run.game).values()
    unlike_data = (seeds for seeds in games if len({run.manifest.data_checksums for run in seeds}) > 1)
    if any(_folders_differ(seeds, known, "data") for seeds in unlike_data):
        return ["data"]
    if any(_folders_differ(seeds, known, "from") for seeds in games):
        return ["from"]
    # A frozen policy plays as well in its first iteration as in its last.
    lengths = ({known[run].get(_LENGTH) for run in seeds if not _is_frozen(run)} for seeds in games)
    return [_LENGTH] if by_length and any(len(own - {None}) > 1 for own in lengths) else []


def _folders_differ(seeds: Sequence[RunSummary], known: _Circumstances, parent: str) -> bool:
    """Each seed may have a parent of its own, so only their folders' names can say that they are of two kinds."""
    # Only the last name counts, since data moves between disks. That name may hold the seed, as `data2` does.
    names = {run: " and ".join(map(os.path.basename, known[run][parent].split(" and "))) for run in seeds}
    unseeded = {re.sub(rf"(?<!\d){run.manifest.seed}$", "", name) for run, name in names.items() if name}
    return len(set(names.values()) - {""}) > 1 and len(unseeded) > 1


def _labels(experiments: Sequence[Facts]) -> list[str]:
    """Each label is the agent's name, and then what differs from the other experiments with that name."""
    kinds = group_by(experiments, lambda facts: facts["training"])
    namesakes = group_by(experiments, lambda facts: (facts["training"], facts["agent"]))
    telling = {key: _telling_names(group) for key, group in namesakes.items()}
    sticky = {facts[_STICKY] for facts in experiments if _STICKY in facts}
    labels, spellings = [], []
    for facts in experiments:
        kind, agent = facts["training"], facts["agent"]
        conditions = [name for name in varying(kinds[kind]) if name in _CONDITIONS and name != _STICKY]
        conditions += [_STICKY] if len(sticky) > 1 else []
        names = list(dict.fromkeys([*conditions, *telling[kind, agent]]))
        words = [_phrase(name, facts[name], names) for name in names if facts.get(name)]
        title = f"online {agent}" if kind == "online" and len(kinds) > 1 else agent
        label = plain(", ".join([title, *words]))
        # Users' names can make two labels the same, also once they are spelt in ASCII.
        spellings.append(anyascii(label))
        count = spellings.count(spellings[-1])
        labels.append(label if count == 1 else f"{label} ({count})")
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
