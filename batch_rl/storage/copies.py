"""Tells the copies and backups of a run from other runs, so that its steps and its scores count once.

A copy is known by what it holds, and not by its path. It has the run's environment, agent, seed and settings, and
nothing that the run lacks. So an older backup is a copy too. Equal shards alone prove nothing, since two agents with
one seed play alike until they begin to learn.
"""

import re
from collections.abc import Hashable, Sequence

from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, Run
from batch_rl.storage.metrics_file import read_metrics
from batch_rl.storage.provenance import FirstWeights

# These say nothing of how an agent learns, so a run and its backup may have been resumed with different ones. Whatever
# they change in the data shows in the environment or the shards.
_NOT_OF_LEARNING = re.compile(
    r"Runner\.|Environment\.(?!terminal_on_life_loss)|OfflineData\.preload|Agent\.epsilon_eval"
)
_RESULTS = ("steps", "loss", "eval_return")
_HOLDS_A_PATH = re.compile(r"""['"].*[/\\~]""")  # An export leaves such values out.


def split_copies(runs: Sequence[Run], *, same_scores: bool) -> tuple[list[Run], dict[RunFolder, RunFolder]]:
    """Returns the runs that are not copies, and for each copy the run that counts in its place.

    That is the one that has got furthest, then the one with the most of its files, and then the first. With
    `same_scores`, runs that logged the same steps but were evaluated differently are not copies. Offline runs
    need it, since they have no shards to compare.
    """
    groups: dict[Hashable, list[Run]] = {}
    for folder, manifest in runs:
        if manifest.iterations:
            groups.setdefault(origin(manifest), []).append((folder, manifest))
    copies = {}
    for group in (group for group in groups.values() if len(group) > 1):
        kept: list[Run] = []
        for run in sorted(group, key=_fullness, reverse=True):
            if original := next((other for other in kept if _is_copy(run, other, same_scores)), None):
                copies[run[0]] = original[0]
            else:
                kept.append(run)
    return [run for run in runs if run[0] not in copies], copies


def copy_note(copy: RunFolder, original: RunFolder) -> str:
    return f"{copy.root} is a copy of {original.root}, so it is not counted again."


def origin(manifest: Manifest) -> Hashable:
    """Returns what a run began with, apart from its settings. It leaves out paths, since folders move."""
    data, weights = manifest.fixed_data, manifest.parent(FirstWeights)
    own = manifest.environment, manifest.agent, manifest.seed, manifest.num_envs, manifest.offline
    return own, weights and weights.checksum, data and data.subset, manifest.data_checksums


def _fullness(run: Run) -> tuple[int, int, int, bool]:
    folder, manifest = run
    missing = folder.missing_files(shard.index for shard in manifest.shards)
    return len(manifest.shards), manifest.iterations, -len(missing), not folder.data_only


def _is_copy(run: Run, fuller: Run, same_scores: bool) -> bool:
    alike = _has_shards_of(run[1], fuller[1]) and _learn_alike(run[1], fuller[1])
    return alike and (not same_scores or _same_results(run, fuller))


def _has_shards_of(manifest: Manifest, fuller: Manifest) -> bool:
    theirs = {shard.index: shard.checksums for shard in fuller.shards}
    # `derive` adds arrays to the same steps, so only those that both have are compared.
    return all(
        shard.index in theirs
        and all(theirs[shard.index].get(name, crc) == crc for name, crc in shard.checksums.items())
        for shard in manifest.shards
    )


def _learn_alike(one: Manifest, other: Manifest) -> bool:
    if not (one.settings and other.settings):  # Derived data does not record them.
        return True
    names = (name for name in {**one.settings, **other.settings} if not _NOT_OF_LEARNING.match(name))
    pairs = ((one.settings.get(name, ""), other.settings.get(name, "")) for name in names)
    return all(a == b or _HOLDS_A_PATH.search(a) or _HOLDS_A_PATH.search(b) for a, b in pairs)


def _same_results(one: Run, other: Run) -> bool:
    ours, theirs = ({line["iteration"]: line for line in read_metrics(run[0])} for run in (one, other))
    pairs = [(ours[iteration], theirs[iteration]) for iteration in sorted(ours.keys() & theirs.keys())]
    if any(a.get(name) != b.get(name) for a, b in pairs for name in _RESULTS):
        return False
    # Scores can tie by chance. The seconds that an iteration took are equal only in a copy of the file.
    if any("seconds" in a and a["seconds"] == b.get("seconds") for a, b in pairs):
        return True
    asked = [(m.settings, m.offline and m.data_runs) for _, m in (one, other)]
    return asked[0] == asked[1] or not (one[1].settings and other[1].settings)
