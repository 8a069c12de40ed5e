"""Groups an export's runs into experiments, so that its card averages only like with like."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from batch_rl.publish.anonymous import REMOVED, anonymous_manifest
from batch_rl.runs.experiment import Facts, experiment_settings, varying
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.provenance import FirstWeights

_OF_THE_GAME = ("game", "action_names", "action_ids", "rom_md5")
_POLICY_FILE = re.compile(r"\.(\d+)\.npz\W*$")


class Experiment(NamedTuple):
    label: str  # The agent's name, with a number if other experiments have that name.
    differences: str  # What sets it apart from those.
    runs: dict[str, Manifest]  # By their folders in the export.


def find_experiments(places: Mapping[str, Manifest]) -> list[Experiment]:
    """Returns the experiments among the runs, with no path left in their manifests or their words."""
    kinds: list[Facts] = []
    groups: dict[int, dict[str, Manifest]] = {}
    for place, original in places.items():
        manifest = anonymous_manifest(original)
        if (facts := _facts(place, manifest, original)) not in kinds:
            kinds.append(facts)
        groups.setdefault(kinds.index(facts), {})[place] = manifest
    return [Experiment(*_words(facts, kinds), groups[number]) for number, facts in enumerate(kinds)]


def _words(own: Facts, kinds: Sequence[Facts]) -> tuple[str, str]:
    """Returns an experiment's label and differences."""
    namesakes = [facts for facts in kinds if facts["agent"] == own["agent"]]
    if len(namesakes) == 1:
        return own["agent"], ""
    different = varying(namesakes)
    differences = "; ".join(f"{name} = {value}" for name, value in own.items() if name in different)
    return f"{own['agent']} ({namesakes.index(own) + 1})", differences or "it lacks the others' settings"


def _facts(place: str, manifest: Manifest, original: Manifest) -> Facts:
    """Returns all that must agree for two runs to be one experiment. Only the `original` manifest has its paths."""
    spec, platform = manifest.environment, manifest.last_platform
    settings = experiment_settings(manifest)
    facts = {"agent": manifest.agent}
    facts |= {name: value for name, value in settings.items() if name != "Runner.seed"}
    facts |= {
        name: str(value) for name, value in dataclasses.asdict(spec).items() if name not in _OF_THE_GAME
    }
    facts |= {f"code:{module}": checksum for module, checksum in platform.code.items()}
    if settings:
        facts["iterations"] = str(manifest.iterations)
    else:
        facts["protocol"] = manifest.protocol or "not recorded"
    if policy := _POLICY_FILE.search(original.settings.get("Runner.behaviour_policy", "")):
        facts["the policy's iteration"] = policy[1]
    parents = {"data": manifest.fixed_data, "weights": manifest.parent(FirstWeights)}
    taken = [name for name, parent in parents.items() if parent]
    if taken:
        facts["began with"] = " and ".join(f"another run's {name}" for name in taken)
    # The settings do not say who played derived, collected or fine-tuned data, so the folder has to.
    if not settings or taken or any(REMOVED in value for value in settings.values()):
        folder = PurePosixPath(place)
        seed = folder.name if folder.name.isdecimal() else None
        parts = ("GAME" if part == spec.game else "SEED" if part == seed else part for part in folder.parts)
        facts["folder"] = "/".join(parts)
    return facts
