"""Names the folders that runs lie in and learned from. A report is passed around, so no name is an absolute path."""

import collections
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from batch_rl.runs.short_paths import paths_in, public_parts, short_paths, with_short_paths
from batch_rl.storage.manifest import Manifest, Run
from batch_rl.storage.provenance import FirstWeights

_SEED = re.compile(r"^(run[-_]?\d+|\d\d?)$|[-_]?seed[-_=]?\d+", re.I)


class Places(NamedTuple):
    """Short names without a game or a seed, so that the runs of one experiment share them."""

    folder: str
    data: str  # As in "expert and noisy". It is empty if the run has no fixed data.
    first_policy: str  # It is empty if the run began from fresh weights.


class _Place(NamedTuple):
    """A run's path without its game and seed: `a/cql` for `a/cql/Pong/1`."""

    whole: str  # A game that is only a piece of a folder's name stays, as in `expert_pong`.
    family: str  # Here that is `expert_GAME`, which other games share.
    content: Hashable  # The run's checksum or, if none is recorded, its path.


def find_places(runs: Sequence[Run]) -> list[Places]:
    folders, data, policies = [], [], []
    for folder, manifest in runs:
        game, seed, weights = manifest.environment.game, manifest.seed, manifest.parent(FirstWeights)
        folders.append([_place(str(folder.root), None, game, seed)])
        data.append([_place(run.path, run.checksum, game, run.seed) for run in manifest.data_runs])
        policies.append([_place(weights.path, weights.checksum, game, seed)] if weights else [])
    return list(map(Places, _named(folders), _named(data), _named(policies)))


def run_names(roots: Iterable[Path], named: Sequence[Path]) -> dict[Path, str]:
    """Gives each run its path from the working directory, or else from the `named` folder that holds it."""
    here = Path.cwd()
    bases = [] if here == here.parent else [here]
    bases += [folder.parent for folder in named]
    shortest, names = short_paths(map(str, roots)), {}
    for path, short in shortest.items():
        base = next(base for base in bases if Path(path).is_relative_to(base))
        length = max(len(Path(path).relative_to(base).parts), short.count("/") + 1)
        names[path] = "/".join(public_parts(path)[-length:]) or short
    return {Path(path): name for path, name in _distinct(names).items()}


def public_settings(manifests: Sequence[Manifest]) -> list[dict[str, str]]:
    """Returns each run's gin bindings with short paths. Values that differed still do."""
    paths = [path for m in manifests for value in m.settings.values() for path in paths_in(value)]
    short = _distinct(short_paths(paths))
    return [{name: with_short_paths(value, short) for name, value in m.settings.items()} for m in manifests]


def _place(path: str, checksum: Hashable, game: str, seed: int | None) -> _Place:
    parts = list(Path(path).parts)
    if parts[-1].endswith(".npz"):  # A policy's file stands for its run.
        del parts[-2 if parts[-2:-1] in (["policies"], ["checkpoints"]) else -1 :]
    name = re.compile(f"(?<![a-z]){re.escape(game.replace('/', '_'))}(?![a-z])", re.I)
    *above, last = parts
    is_seed = last == str(seed) or (last.isdecimal() and any(map(name.fullmatch, above[-1:])))
    parts = [*above, "" if is_seed else _SEED.sub("", last)]
    whole = [part for part in parts if not name.fullmatch(part)]
    family = [name.sub("GAME", part) for part in whole]
    return _Place(str(Path(*whole)), str(Path(*family)), path if checksum is None else checksum)


def _named(runs: Sequence[Sequence[_Place]]) -> list[str]:
    """Names each run's places. A family keeps its folder's whole name, unless it has several.

    Families with the same content are one folder that was moved or copied, and share the name of the first.
    """
    families = collections.defaultdict(list)
    for place in sorted((place for places in runs for place in places), key=lambda place: place.family):
        families[place.family].append(place)
    by_content: dict[frozenset[Hashable], str] = {}
    shown = {}
    for family, places in families.items():
        name = places[0].whole if len({place.whole for place in places}) == 1 else family
        shown[family] = by_content.setdefault(frozenset(place.content for place in places), name)
    short = _distinct(short_paths(shown.values()))
    return [" and ".join(sorted({short[shown[place.family]] for place in places})) for places in runs]


def _distinct(names: Mapping[str, str]) -> dict[str, str]:
    """Numbers the paths that have the same name, as two users' `data` do."""
    seen: collections.Counter[str] = collections.Counter()
    distinct = {}
    for path, name in sorted(names.items()):
        seen[name] += 1
        distinct[path] = name if seen[name] == 1 else f"{name} ({seen[name]})"
    return distinct
