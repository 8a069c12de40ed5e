"""The dataset card of an export: a README.md with the header that the Hugging Face Hub reads."""

import dataclasses
import re
import shlex
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from batch_rl.console.templates import fill_template
from batch_rl.console.wording import counted, format_bytes, plain
from batch_rl.publish._index import PublishedRun
from batch_rl.publish.anonymous import REMOVED, anonymous_manifest
from batch_rl.runs.experiment import Facts, experiment_settings, varying
from batch_rl.storage.manifest import Manifest, spec_options
from batch_rl.storage.provenance import FirstWeights, Original
from batch_rl.system.machine import library_versions

SUBSET_WARNING = (
    "Some runs are derived from a subset. Games that remember earlier episodes can then be rebuilt only with the "
    "ale-py version that made them."
)
_SIZES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")
_OF_THE_GAME = ("game", "action_names", "action_ids", "rom_md5")
_POLICY_FILE = re.compile(r"\.(\d+)\.npz\W*$")

Row = tuple[str, ...]


class Experiment(NamedTuple):
    label: str  # The agent's name, with a number if other experiments have that name.
    differences: str  # What sets it apart from those.
    runs: dict[str, Manifest]  # By their folders in the export.


def card_text(places: Mapping[str, Manifest], published: Sequence[PublishedRun], url: str | None) -> str:
    """Returns the card. `url` is where the export will be, if that is known."""
    experiments, libraries = _experiments(places), list(library_versions())
    manifests = [manifest for experiment in experiments for manifest in experiment.runs.values()]
    games, steps = {manifest.environment.game for manifest in manifests}, sum(run.steps for run in published)
    atari = all(manifest.environment.kind == "atari" for manifest in manifests)
    differences = [(e.label, e.differences, next(iter(e.runs))) for e in experiments if e.differences]
    versions = [stretch.platform.versions for manifest in manifests for stretch in manifest.stretches()]
    digits = len(str(steps)) - 4
    return fill_template(
        "batch_rl.publish",
        "card.md.jinja",
        _escape_markdown,
        title=f"Replay data of {counted(len(games), 'Atari game' if atari else 'environment')}",
        size_category="n<1K" if digits < 0 else f"{_SIZES[digits]}<n<{_SIZES[digits + 1]}",
        steps=f"{steps:,}",
        runs=counted(len(published), "run"),
        download=format_bytes(sum(run.download_bytes for run in published)),
        frames=format_bytes(sum(run.frame_bytes for run in published)),
        url=url and shlex.quote(plain(url)),
        opener="open_games" if atari and len(games) > 1 else "open_dataset",
        returns=sorted(row for experiment in experiments for row in _returns(experiment)),
        differences=sorted(differences),
        protocols=[row for experiment in experiments for row in _protocols(experiment)],
        warning=SUBSET_WARNING if any(map(subset_of, manifests)) else "",
        libraries=libraries,
        versions=[tuple(own.get(name, "unknown") for name in libraries) for own in versions],
    )


def subset_of(manifest: Manifest) -> str | None:
    """Returns the subset from which a run was derived, or None if it has all of its source or is not derived."""
    original = manifest.parent(Original)
    return original.subset if original and original.subset != "all" else None


def _returns(experiment: Experiment) -> Iterator[Row]:
    games: dict[str, list[Manifest]] = {}
    for manifest in experiment.runs.values():
        games.setdefault(_game(manifest), []).append(manifest)
    for game, runs in games.items():
        seeds, steps = ", ".join(str(run.seed) for run in runs), sum(run.num_steps for run in runs)
        mean = statistics.fmean(map(_mean_return, runs))
        last = statistics.fmean(run.shards[-1].mean_return for run in runs)
        yield game, experiment.label, seeds, f"{steps:,}", f"{mean:,.1f}", f"{last:,.1f}"


def _mean_return(run: Manifest) -> float:
    return statistics.fmean([s.mean_return for s in run.shards], [s.episodes for s in run.shards])


def _game(manifest: Manifest) -> str:
    spec = manifest.environment
    facts = {"actions": spec.num_actions, **spec_options(spec), "subset": subset_of(manifest)}
    known = ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
    return f"{spec.game} ({known})"


def _protocols(experiment: Experiment) -> Iterator[Row]:
    games: dict[Row, set[str]] = {}
    for manifest in experiment.runs.values():
        spec = manifest.environment
        frames = f"frames {' x '.join(map(str, spec.observation_shape))}"
        environment = f"{frames}, frame skip {spec.frame_skip}, sticky probability {spec.sticky_probability}"
        games.setdefault((manifest.protocol or "not recorded", environment), set()).add(spec.game)
    return ((", ".join(sorted(names)), experiment.label, *row) for row, names in games.items())


def _escape_markdown(value: object) -> str:
    return re.sub(r"([\\|`*<>\[\]&$~]|\b_|_\b)", r"\\\1", plain(value))


def _experiments(places: Mapping[str, Manifest]) -> list[Experiment]:
    """Groups the runs so that only like is averaged with like. No path is left in their manifests or their words."""
    kinds: list[Facts] = []
    groups: dict[int, dict[str, Manifest]] = {}
    for place, original in places.items():
        manifest = anonymous_manifest(original)
        if (facts := _facts(place, manifest, original)) not in kinds:
            kinds.append(facts)
        groups.setdefault(kinds.index(facts), {})[place] = manifest
    experiments = []
    for own, runs in zip(kinds, groups.values(), strict=True):
        label, differences = own["agent"], ""
        namesakes = [facts for facts in kinds if facts["agent"] == label]
        if different := varying(namesakes):
            label += f" ({namesakes.index(own) + 1})"
            differences = "; ".join(f"{name} = {value}" for name, value in own.items() if name in different)
            differences = differences or "it lacks the others' settings"
        experiments.append(Experiment(label, differences, runs))
    return experiments


def _facts(place: str, manifest: Manifest, original: Manifest) -> Facts:
    """Returns all that must agree for two runs to be one experiment. Only the `original` manifest has its paths."""
    spec, platform = manifest.environment, manifest.last_platform
    settings = experiment_settings(manifest)
    facts = {"agent": manifest.agent}
    facts |= {name: value for name, value in settings.items() if name != "Runner.seed"}
    facts |= {key: str(value) for key, value in dataclasses.asdict(spec).items() if key not in _OF_THE_GAME}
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
