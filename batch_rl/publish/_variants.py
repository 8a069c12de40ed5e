"""Tells apart the runs of an export that share an agent's name, so that its card averages only like with like."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from batch_rl.publish.anonymous import REMOVED, anonymous_manifest
from batch_rl.runs.experiment import experiment_settings
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.provenance import FirstWeights

Facts = dict[str, str]

_OF_THE_GAME = ("game", "action_names", "action_ids", "rom_md5")
_POLICY_FILE = re.compile(r"\.(\d+)\.npz\W*$")


class Variant(NamedTuple):
    label: str  # The agent's name, with a number if other runs of that name differ.
    differences: str


def find_variants(runs: Mapping[str, Manifest]) -> dict[str, Variant]:
    """Returns each run's variant, which names no path. The runs are keyed by their folders in the export."""
    facts = {place: _facts(place, manifest) for place, manifest in runs.items()}
    kinds: dict[str, list[Facts]] = {}
    for own in facts.values():
        if own not in kinds.setdefault(own["agent"], []):
            kinds[own["agent"]].append(own)
    return {place: _variant(own, kinds[own["agent"]]) for place, own in facts.items()}


def _variant(own: Facts, kinds: list[Facts]) -> Variant:
    agent = own["agent"]
    if len(kinds) == 1:
        return Variant(agent, "")
    varying = [name for name in own if any(other.get(name) != own[name] for other in kinds)]
    differences = "; ".join(f"{name} = {own[name]}" for name in varying)
    return Variant(f"{agent} ({kinds.index(own) + 1})", differences or "it lacks the others' settings")


def _facts(place: str, original: Manifest) -> Facts:
    """Returns all that must agree for two runs to be one experiment."""
    manifest = anonymous_manifest(original)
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
    taken = [
        name
        for name, has in (("data", manifest.fixed_data), ("weights", manifest.parent(FirstWeights)))
        if has
    ]
    if taken:
        facts["began with"] = " and ".join(f"another run's {name}" for name in taken)
    # The settings do not say who played derived, collected or fine-tuned data, so the folder has to.
    if not settings or taken or any(REMOVED in value for value in settings.values()):
        folder = PurePosixPath(place)
        seed = folder.name if folder.name.isdecimal() else None
        parts = ("GAME" if part == spec.game else "SEED" if part == seed else part for part in folder.parts)
        facts["folder"] = "/".join(parts)
    return facts
