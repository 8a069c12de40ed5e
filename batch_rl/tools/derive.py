"""Plays logged episodes again, and writes them as a dataset with other observations."""

import array
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batch_rl.console.progress import advance, expect_steps
from batch_rl.dataset.reader import check_runs, open_runs, read_runs, selection_of, step_index, take_subset
from batch_rl.dataset.writer import require_empty
from batch_rl.envs.emulator import check_playable
from batch_rl.errors import UserError
from batch_rl.playback.checks import checked
from batch_rl.playback.player import View
from batch_rl.playback.replayer import Played, replaying
from batch_rl.storage.appender import Appender
from batch_rl.storage.discovery import PathLike, full_path, named_folder, refuse_hiding
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest, Run, differences, is_in_colour, json_checksum, read_manifest
from batch_rl.storage.provenance import Original
from batch_rl.storage.records import to_fields
from batch_rl.storage.shard import Shard, StoredEpisode
from batch_rl.system.machine import library_versions

_SCREEN_SIZES = range(8, 513)


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """Each field is the flag of `batch-rl derive` that has its name. None keeps the source's size."""

    screen_size: int | None
    color: bool
    ram: bool
    subset: str
    seed: int


class Derived(NamedTuple):
    folder: RunFolder
    manifest: Manifest
    new_shards: int
    widened: bool  # Whether the subset cut episodes, which were then taken whole.


class _Job(NamedTuple):
    run: Run
    target: RunFolder
    episodes: dict[int, list[int]]  # The numbers of the chosen ones, by their shard's index.
    steps: dict[int, int]  # The total steps of the chosen episodes, by their shard's index.
    widened: bool


def derive_runs(source: PathLike, destination: PathLike, wanted: Wanted) -> Iterator[Derived]:
    """Derives each run under `source` into the matching folder under `destination`. Call it again to resume."""
    if wanted.screen_size not in (None, *_SCREEN_SIZES):
        raise UserError(f"--screen_size must be from {_SCREEN_SIZES[0]} to {_SCREEN_SIZES[-1]}.")
    root, final, runs = named_folder(source), full_path(destination), read_runs(source)
    if final.resolve().is_relative_to(root.resolve()):
        raise UserError(f"{final} lies inside the source, {root}. Name a folder outside it.")
    refuse_hiding(source, final)
    for folder, manifest in runs:
        if manifest.environment.kind != "atari" or "start_state" in manifest.missing:
            raise UserError(f"{folder.root} has no Atari emulator states, so it cannot be played again.")
        check_playable(manifest.environment)
    jobs: list[_Job] = []
    for game in dict.fromkeys(manifest.environment for _, manifest in runs):
        alike = [run for run in runs if run[1].environment == game]
        targets = [RunFolder(final / folder.root.relative_to(root)) for folder, _ in alike]
        jobs += _choose(alike, targets, wanted)
    for job in jobs:  # Before anything is written.
        _begun(job, wanted)
    expect_steps(sum(sum(job.steps.values()) for job in jobs))
    for job in jobs:
        with RunLock(job.target) as lock:
            derived = _derive(job, wanted, lock)
        yield derived


def _choose(runs: Sequence[Run], targets: Sequence[RunFolder], wanted: Wanted) -> Iterator[_Job]:
    """Applies the subset to one game's runs together, as a reader of them would."""
    is_new = not any(target.manifest.exists() for target in targets)
    data = open_runs(runs, need_frames=False)
    selection = selection_of(take_subset(data, wanted.subset, wanted.seed, check_names=is_new))
    for number in np.unique(selection.run).tolist():
        rows = selection.take(selection.run == number)
        episodes, steps = {}, {}
        for place in np.unique(rows.shard).tolist():
            shard, own = step_index(data).shards.open(place), np.unique(rows.episode[rows.shard == place])
            episodes[shard.info.index] = own.tolist()
            steps[shard.info.index] = int(shard.table.length[own].sum())
        widened = sum(steps.values()) > int(rows.steps.sum())
        yield _Job(runs[number], targets[number], episodes, steps, widened)


def _begun(job: _Job, wanted: Wanted) -> Manifest:
    """Returns the manifest to add shards to. Refuses a folder that holds anything but this derived run."""
    source = job.run[1]
    sides = (wanted.screen_size,) * 2 if wanted.screen_size else source.environment.observation_shape[:2]
    colours = [3] if wanted.color or is_in_colour(source.environment) else []
    spec = dataclasses.replace(source.environment, observation_shape=(*sides, *colours))
    protocol = source.protocol
    if spec != source.environment and not (protocol or "").startswith("not"):
        protocol = f"not the 2019 protocol: frames of shape {spec.observation_shape} were derived"
    checksum = json_checksum(source.shards[0].checksums)
    original = Original(checksum=checksum, subset=wanted.subset, seed=wanted.seed, ram=wanted.ram)
    fresh = Manifest(
        environment=spec,
        agent=source.agent,
        seed=source.seed,
        num_envs=source.num_envs,
        protocol=protocol,
        missing=source.missing,
        parents=(*(parent for parent in source.parents if not isinstance(parent, Original)), original),
        fixed_data=source.fixed_data,
        python_policy=source.python_policy,
        planned_iterations=source.planned_iterations if sum(job.steps.values()) == source.num_steps else None,
    )
    if not job.target.manifest.exists():
        require_empty(job.target)
        return fresh
    found = read_manifest(job.target)
    changed = differences(to_fields(found.environment), to_fields(spec))
    if found.shards:
        changed += differences(to_fields(found.parent(Original) or {}), to_fields(original))
    # A subset of a source that has grown since may be other episodes.
    done = {index: steps for index, steps in job.steps.items() if index < found.iterations}
    is_trained = found.settings or found.offline
    if changed or is_trained or done != {info.index: info.steps for info in found.shards}:
        reasons = [phrase for phrase in changed if not phrase.startswith(("role", "checksum"))]
        reason = reasons[0] if reasons else "it has other episodes"
        raise UserError(
            f"{job.target.root} holds other data ({reason}). To go on with it, use the source and flags that began "
            "it. Otherwise name a new folder."
        )
    check_runs([(job.target, found)], allow_mixed=False)
    return fresh.with_progress_of(found)


def _derive(job: _Job, wanted: Wanted, lock: RunLock) -> Derived:
    manifest = _begun(job, wanted)
    spec, before = manifest.environment, len(manifest.shards)
    appender = Appender(job.target, lock, manifest)
    appender.commit(manifest)
    advance(manifest.num_steps, skipped=True)
    with replaying(job.run, job.run[0].root, False, View(spec, wanted.ram)) as replayer:
        left = (shard for shard in replayer.shards if shard.info.index >= manifest.iterations)
        chosen = ((shard, job.episodes.get(shard.info.index)) for shard in left)
        for shard, played in replayer.play((shard, numbers) for shard, numbers in chosen if numbers):
            index = shard.info.index
            rows = job.steps[index] + len(job.episodes[index]) * (spec.stack_size - 1)
            platform = dataclasses.replace(shard.platform, versions=library_versions())
            episodes = _checked(shard.unloaded(), played)
            appender.commit(appender.write(episodes, platform, rows=rows, index=index))
    return Derived(job.target, appender.manifest, len(appender.manifest.shards) - before, job.widened)


def _checked(shard: Shard, played: Played) -> Iterator[EpisodeLog]:
    """Yields each episode with its new observations, after checking that the emulator reproduced the stored ones."""
    for number, log in checked(shard, played, frames=shard.frames_path.exists()):
        log.view.probabilities = array.array(
            "f", shard.probabilities[StoredEpisode(shard, number).span].tolist()
        )
        advance(log.length)
        yield log.view
