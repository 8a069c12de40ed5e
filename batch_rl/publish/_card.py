"""The dataset card of an export: a README.md with the header that the Hugging Face Hub reads."""

import re
import shlex
import statistics
from collections.abc import Iterable, Mapping, Sequence

from batch_rl.console.wording import counted, format_bytes, plain
from batch_rl.publish._index import PublishedRun
from batch_rl.publish._variants import Variant, find_variants
from batch_rl.publish.anonymous import anonymous_manifest
from batch_rl.storage.manifest import Manifest, spec_options
from batch_rl.storage.provenance import Original
from batch_rl.system.machine import library_versions

SUBSET_WARNING = (
    "Some runs are derived from a subset. Games that remember earlier episodes can then be rebuilt only with the "
    "ale-py version that made them."
)
_SIZES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")

_ABOUT_URL = " `URL` is this dataset's page on the Hugging Face Hub, or any other address of the folder with this file."
_VARIANTS = """
Runs that share an agent's name but differ in more than game and seed are numbered, and never averaged together.

{table}
"""

_TEXT = """---
pretty_name: {title}
task_categories:
- reinforcement-learning
tags:
- offline-rl
- batch_rl
size_categories:
- {size_category}
viewer: false
---

# {title}

These are {steps:,} steps that the agents below took, in {runs}. It was made with batch_rl, and is stored
as each episode's start and actions. Those take {download}. The frames, which take {frames}, are rebuilt on your
machine and checked against the originals' checksums. No ROM is included: ale-py brings them.

## How to load it

Install batch_rl.{about_url}

```sh
batch-rl pull {url} data    # --games and --seeds take a part, and --dry_run only prints the sizes
```

```python
import batch_rl

data = batch_rl.{opener}("data")
batch = next(data.batches(batch_size=32, seed=0))
```

## Games and returns

A return is an episode's raw score. The table has the mean over each run's episodes, and then over the runs.
The last shard is the last iteration.

{returns}
{variants}
## Protocol

The 2019 protocol is that of the DQN Replay Dataset. A run's `manifest.json` has its environment and, unless it was
derived or logged from Python, its agent's settings.

{protocols}

## Versions

With another ale-py than the one named here, rebuilding takes longer, and is refused if any frame comes out differently.
{warning}

{versions}

## How to cite

Cite this dataset by its address, and the batch_rl version above. Its design is from:

```bibtex
@inproceedings{{agarwal2020optimistic,
  title = {{An Optimistic Perspective on Offline Reinforcement Learning}},
  author = {{Agarwal, Rishabh and Schuurmans, Dale and Norouzi, Mohammad}},
  booktitle = {{International Conference on Machine Learning}},
  year = {{2020}}
}}
```
"""


def card_text(places: Mapping[str, Manifest], published: Sequence[PublishedRun], url: str | None) -> str:
    """Returns the card. `url` is where the export will be, if that is known."""
    variants = find_variants(places)
    runs = [(variants[place].label, anonymous_manifest(manifest)) for place, manifest in places.items()]
    manifests = [manifest for _, manifest in runs]
    games, steps = {manifest.environment.game for manifest in manifests}, sum(run.steps for run in published)
    atari = all(manifest.environment.kind == "atari" for manifest in manifests)
    digits = len(str(steps)) - 4
    return _TEXT.format(
        title=f"Replay data of {counted(len(games), 'Atari game' if atari else 'environment')}",
        size_category="n<1K" if digits < 0 else f"{_SIZES[digits]}<n<{_SIZES[digits + 1]}",
        steps=steps,
        runs=counted(len(published), "run"),
        download=format_bytes(sum(file.size for run in published for file in run.files)),
        frames=format_bytes(sum(run.frame_bytes for run in published)),
        opener="open_games" if atari and len(games) > 1 else "open_dataset",
        returns=_table(("Game", "Agent", "Seeds", "Steps", "Mean return", "Last shard's"), _returns(runs)),
        variants=_differences(variants),
        url=shlex.quote(url or "URL"),
        about_url="" if url else _ABOUT_URL,
        protocols=_table(("Games", "Agent", "Protocol", "Environment"), _protocols(runs)),
        warning=SUBSET_WARNING if any(map(subset_of, manifests)) else "",
        versions=_table(
            tuple(names := library_versions()),
            (
                tuple(s.platform.versions.get(name, "unknown") for name in names)
                for m in manifests
                for s in m.stretches()
            ),
        ),
    )


def _differences(variants: Mapping[str, Variant]) -> str:
    first_places = {variant: place for place, variant in reversed(list(variants.items()))}
    rows = sorted((*variant, place) for variant, place in first_places.items() if variant.differences)
    return _VARIANTS.format(table=_table(("Agent", "What differs", "Its first run"), rows)) if rows else ""


def _returns(labelled: Sequence[tuple[str, Manifest]]) -> Iterable[tuple[str, ...]]:
    groups: dict[tuple[str, str], list[Manifest]] = {}
    for agent, manifest in labelled:
        groups.setdefault((_game(manifest), agent), []).append(manifest)
    for names, runs in sorted(groups.items()):
        means = (
            statistics.fmean([s.mean_return for s in m.shards], [s.episodes for s in m.shards]) for m in runs
        )
        yield (
            *names,
            ", ".join(str(m.seed) for m in runs),
            f"{sum(m.num_steps for m in runs):,}",
            f"{statistics.fmean(means):,.1f}",
            f"{statistics.fmean(m.shards[-1].mean_return for m in runs):,.1f}",
        )


def subset_of(manifest: Manifest) -> str | None:
    """Returns the subset from which a run was derived, or None if it has all of its source or is not derived."""
    original = manifest.parent(Original)
    return original.subset if original and original.subset != "all" else None


def _game(manifest: Manifest) -> str:
    spec = manifest.environment
    facts = {"actions": spec.num_actions, **spec_options(spec), "subset": subset_of(manifest)}
    return (
        f"{spec.game} ({', '.join(f'{name} {value}' for name, value in facts.items() if value is not None)})"
    )


def _protocols(labelled: Sequence[tuple[str, Manifest]]) -> Iterable[tuple[str, ...]]:
    games: dict[tuple[str, ...], set[str]] = {}
    for agent, manifest in labelled:
        spec = manifest.environment
        frames = " x ".join(map(str, spec.observation_shape))
        environment = (
            f"frames {frames}, frame skip {spec.frame_skip}, sticky probability {spec.sticky_probability}"
        )
        protocol = manifest.protocol or "not recorded"
        games.setdefault((agent, protocol, environment), set()).add(spec.game)
    return ((", ".join(sorted(names)), *row) for row, names in games.items())


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Formats a Markdown table with each distinct row once. Any Markdown or HTML in the cells is escaped."""

    def line(cells: Sequence[str]) -> str:
        return (
            "| "
            + " | ".join(re.sub(r"([\\|`*<>\[\]&$~]|\b_|_\b)", r"\\\1", plain(cell)) for cell in cells)
            + " |"
        )

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, dict.fromkeys(rows))])
