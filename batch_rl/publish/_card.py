"""The dataset card of an export: a README.md with the header that the Hugging Face Hub reads."""

import re
import shlex
import statistics
from collections.abc import Iterator, Mapping, Sequence

from batch_rl.console.templates import fill_template
from batch_rl.console.wording import counted, format_bytes, plain
from batch_rl.publish._experiments import Experiment, find_experiments
from batch_rl.publish._index import PublishedRun
from batch_rl.storage.manifest import Manifest, spec_options
from batch_rl.storage.provenance import Original
from batch_rl.system.machine import library_versions

SUBSET_WARNING = (
    "Some runs are derived from a subset. Games that remember earlier episodes can then be rebuilt only with the "
    "ale-py version that made them."
)
_SIZES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")

Row = tuple[str, ...]


def card_text(places: Mapping[str, Manifest], published: Sequence[PublishedRun], url: str | None) -> str:
    """Returns the card. `url` is where the export will be, if that is known."""
    experiments, libraries = find_experiments(places), list(library_versions())
    manifests = [manifest for experiment in experiments for manifest in experiment.runs.values()]
    games, steps = {manifest.environment.game for manifest in manifests}, sum(run.steps for run in published)
    atari = all(manifest.environment.kind == "atari" for manifest in manifests)
    platforms = [stretch.platform for manifest in manifests for stretch in manifest.stretches()]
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
        differences=sorted(
            (e.label, e.differences, next(iter(e.runs))) for e in experiments if e.differences
        ),
        protocols=[row for experiment in experiments for row in _protocols(experiment)],
        warning=SUBSET_WARNING if any(map(subset_of, manifests)) else "",
        libraries=libraries,
        versions=[
            tuple(platform.versions.get(name, "unknown") for name in libraries) for platform in platforms
        ],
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
        means = (
            statistics.fmean([s.mean_return for s in m.shards], [s.episodes for s in m.shards]) for m in runs
        )
        yield (
            game,
            experiment.label,
            ", ".join(str(m.seed) for m in runs),
            f"{sum(m.num_steps for m in runs):,}",
            f"{statistics.fmean(means):,.1f}",
            f"{statistics.fmean(m.shards[-1].mean_return for m in runs):,.1f}",
        )


def _game(manifest: Manifest) -> str:
    spec = manifest.environment
    facts = {"actions": spec.num_actions, **spec_options(spec), "subset": subset_of(manifest)}
    known = ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
    return f"{spec.game} ({known})"


def _protocols(experiment: Experiment) -> Iterator[Row]:
    games: dict[Row, set[str]] = {}
    for manifest in experiment.runs.values():
        spec = manifest.environment
        frames = " x ".join(map(str, spec.observation_shape))
        environment = (
            f"frames {frames}, frame skip {spec.frame_skip}, sticky probability {spec.sticky_probability}"
        )
        games.setdefault((manifest.protocol or "not recorded", environment), set()).add(spec.game)
    return ((", ".join(sorted(names)), experiment.label, *row) for row, names in games.items())


def _escape_markdown(value: object) -> str:
    return re.sub(r"([\\|`*<>\[\]&$~]|\b_|_\b)", r"\\\1", plain(value))
