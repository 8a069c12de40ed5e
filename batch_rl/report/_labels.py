"""Labels each experiment by what sets it apart from the others in a report."""

import re
from collections.abc import Sequence

from anyascii import anyascii

from batch_rl.console.wording import plain
from batch_rl.report._runs import group_by
from batch_rl.runs.experiment import Facts, varying

# An agent's name says nothing of these, so a label has them wherever they vary.
_CONDITIONS = ("subset", "data", "played by", "sticky actions", "fine-tuned", "derived")
# When many settings differ, these say the most.
_TELLING = ("Agent.network", "Agent.loss", "Agent.torso", "Optimizer.name")
_FEW = 3  # If no more settings than this differ, a label has them all.


def labels_for(experiments: Sequence[Facts]) -> list[str]:
    """Each label is the agent's name, and then what differs from the other experiments with that name."""
    kinds = group_by(experiments, lambda facts: facts["training"])
    namesakes = group_by(experiments, lambda facts: (facts["training"], facts["agent"]))
    telling = {key: _telling_names(group) for key, group in namesakes.items()}
    sticky = {facts["sticky actions"] for facts in experiments if "sticky actions" in facts}
    labels, spellings = [], []
    for facts in experiments:
        kind, agent = facts["training"], facts["agent"]
        conditions = [
            name for name in varying(kinds[kind]) if name in _CONDITIONS and name != "sticky actions"
        ]
        conditions += ["sticky actions"] if len(sticky) > 1 else []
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


def natural_order(label: str) -> list[tuple[str, float]]:
    """Sorts "weight=4" before "weight=10", and "rate=5e-05" before "rate=0.001"."""
    parts = re.split(r"(\d+\.?\d*(?:e[-+]?\d+)?)", label)
    return [(text, float(number)) for text, number in zip(parts[::2], [*parts[1::2], "-1"], strict=True)]
