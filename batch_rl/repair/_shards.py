"""Plans what to do about shards and checkpoints that are not whole: mend them, play them again, or give them up."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from batch_rl.console.progress import expect_steps
from batch_rl.console.wording import counted, numbered
from batch_rl.errors import UserError
from batch_rl.repair._files import derived, field_of, replace_file
from batch_rl.repair._plan import RESUME, Plan
from batch_rl.repair.verify import shard_faults
from batch_rl.runs.survey import newest_checkpoint, survey
from batch_rl.storage.faults import by_cause
from batch_rl.storage.files import FileError, command_for, move_file
from batch_rl.storage.layout import iteration_of, numbered_files
from batch_rl.storage.manifest import Manifest, manifest_text
from batch_rl.storage.shard import Shard

_PERMIT = """\
`batch-rl repair` wrote this file. It lets the next resume play finished iterations again, to make what the run has
lost. No finished file changes. The run removes this file once it has caught up.
"""


def _for_each(entries: Mapping[Path, Any], action: Callable[[Path, Any], None]) -> Callable[[], object]:
    return lambda: list(itertools.starmap(action, entries.items()))


def mend_shards(plan: Plan) -> list[UserError]:
    """Plans to rename, recompute or rebuild shard files. Returns the faults that none of these can mend."""
    folder, view, manifest = plan.folder, plan.view, plan.manifest
    faults = shard_faults((view, manifest))
    plan.lost += by_cause(folder, [error for error in faults if not isinstance(error, FileError)])
    bad = {error.path: error for error in faults if isinstance(error, FileError)}
    listed = {info.index: Shard(view, manifest, info) for info in manifest.shards}
    # A lookalike is a shard file whose name was altered, as by a tool that drops `$`. Its frames can be checked
    # only if the shard's sidecar (its file in `meta/`) is whole.
    unsure = {iteration_of(path) for path in bad if path.parent == folder.meta}
    names = {
        meant: path
        for meant, path in view.others.items()
        if iteration_of(meant) in listed
        and path not in bad
        and not ("observation" in meant.name and iteration_of(meant) in unsure)
    }
    if names:
        meant, path = next(iter(names.items()))
        plan.add(
            f"{counted(len(names), 'shard file')} with other names match the manifest, such as {path.name}.",
            f"Rename them, as in {meant.name}.",
            _for_each(names, lambda meant, path: move_file(path, meant)),
        )
    meant_by = {path: meant for meant, path in view.others.items()}
    small: dict[Path, bytes] = {}
    frames: list[FileError] = []
    left: list[FileError] = []
    for path, error in bad.items():
        error.path = meant_by.get(path, path)
        shard = listed[iteration_of(error.path)]
        if data := derived(shard, field_of(shard, path)):
            small[error.path] = data
        else:
            (frames if field_of(shard, path) == "observation" else left).append(error)
    if small:
        plan.add(
            plan.cause([error for error in bad.values() if error.path in small]),
            "Work them out again from the sidecars."
            if len(small) > 1
            else "Work it out again from the sidecar.",
            _for_each(small, functools.partial(replace_file, folder)),
        )
    stuck = {iteration_of(error.path) for error in left}
    playable = [
        e for e in frames if iteration_of(e.path) not in stuck and "start_state" not in manifest.missing
    ]
    if playable:
        indices = {iteration_of(error.path) for error in playable}
        plan.add(
            plan.cause(playable),
            "Rebuild the frames on the emulator.",
            functools.partial(_rebuild, plan, indices),
        )
        frames = [error for error in frames if error not in playable]
    return [*left, *frames]


def _rebuild(plan: Plan, indices: set[int]) -> None:
    from batch_rl.tools.rebuild import rebuild_shard
    from batch_rl.tools.replayer import Replayer, playing  # Loads ALE.

    run = plan.folder, plan.manifest
    with playing(run, plan.named, plan.trust), Replayer(run) as replayer:
        shards = [shard for shard in replayer.shards if shard.info.index in indices]
        expect_steps(sum(shard.info.steps for shard in shards))
        for shard in shards:
            rebuild_shard(shard, replayer)


def redo(plan: Plan, faults: list[UserError]) -> None:
    """Plans for the next resume to play the damaged iterations again. Without an agent, it lists them as lost."""
    folder, manifest = plan.folder, plan.manifest
    if not manifest.settings:
        if faults:
            plan.lost.append(
                f"{plan.cause(faults)} No agent of batch_rl's played this data, so it cannot be made again. Restore "
                f"it from a copy, or go on without those shards: {command_for('repair', folder, '--drop_lost')}"
            )
        return
    found = survey(folder, manifest, faults)
    if not found.redo or (not plan.trained and not faults):
        return
    # A resume and a launch check only quickly, so a file with a fault deep inside must be out of their way.
    damaged = [error.path for error in found.faults if isinstance(error, FileError) and not error.missing]

    def allow() -> None:
        plan.set_aside(damaged)()
        if len(found.redo) > 1:
            replace_file(folder, folder.redo_permit, _PERMIT.encode())

    action = f"Let the next resume play {numbered('iteration', found.redo)} again, and write what is lacking."
    if not found.checkpoint:
        action += " There is no earlier checkpoint to start from."
    plan.add(plan.cause(found.faults), action, allow)
    plan.notes.append(RESUME)


def drop(plan: Plan, faults: list[UserError]) -> None:
    """Plans to give up the shards that are not whole.

    It gives up at most one more iteration if that lets the run resume from a checkpoint. Otherwise the run is kept
    only as data.
    """
    folder, before = plan.folder, plan.manifest
    broken = {iteration_of(error.path) for error in faults if isinstance(error, FileError)}
    after = dataclasses.replace(before, shards=tuple(s for s in before.shards if s.index not in broken))
    found = plan.cause(survey(folder, before, faults).faults if plan.trained else faults)
    if plan.trained:
        checkpoint = newest_checkpoint(folder, after, after.iterations)
        end = checkpoint.manifest.iterations if checkpoint else 0
        plan.trained = len(set(range(end, after.iterations)) - broken) <= 1
        if plan.trained:
            after = after.until(end)
        else:
            plan.add(
                found,
                "Keep the run as data. No checkpoint near its end is left, so it will not be able to resume.",
                functools.partial(_keep_as_data, plan, before),
            )
            found = ""
    if dropped := broken | set(range(after.iterations, before.iterations)):
        files = [
            path
            for iteration, path in folder.iteration_files()
            if iteration >= after.iterations
            or (iteration in broken and path.parent in (folder.replay_logs, folder.meta))
        ]
        aside = plan.set_aside([*files, folder.redo_permit])
        plan.add(found, f"Set the files of {numbered('iteration', dropped)} aside.", aside)
        plan.add("", "Take those iterations out of the manifest.", plan.write_manifest(after))
        plan.manifest = after


def _keep_as_data(plan: Plan, manifest: Manifest) -> None:
    folder = plan.folder
    replace_file(folder, folder.spare_manifest, manifest_text(manifest).encode())
    plan.set_aside([folder.redo_permit, *(path for _, path in numbered_files(folder.checkpoints))])()
