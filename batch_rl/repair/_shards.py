"""Plans what to do about shards and checkpoints that are not whole: mend them, play them again, or give them up."""

import contextlib
import dataclasses
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from batch_rl.console.progress import expect_steps
from batch_rl.console.wording import counted, numbered
from batch_rl.errors import UserError
from batch_rl.repair._plan import RESUME, Plan
from batch_rl.repair.verify import shard_faults
from batch_rl.runs.survey import newest_checkpoint, survey
from batch_rl.storage.compression import compress
from batch_rl.storage.faults import by_cause
from batch_rl.storage.files import FileError, move_file
from batch_rl.storage.layout import iteration_of, numbered_files, shard_file_name
from batch_rl.storage.manifest import Manifest, manifest_text
from batch_rl.storage.npy import checksum, npy_bytes
from batch_rl.storage.shard import Shard
from batch_rl.storage.shard_writer import implied_arrays

_PERMIT = """\
`batch-rl repair` wrote this file. It lets the next resume play finished iterations again, to make what the run has
lost. No finished file changes. The run removes this file once it has caught up.
"""


def mend_shards(plan: Plan) -> list[FileError]:
    """Plans to rename, recompute or rebuild shard files. Returns the faults that none of these can mend."""
    view, manifest = plan.view, plan.manifest
    faults = shard_faults((view, manifest))
    plan.lost += by_cause(plan.folder, [error for error in faults if not isinstance(error, FileError)])
    bad = {error.path: error for error in faults if isinstance(error, FileError)}
    listed = {info.index: Shard(view, manifest, info) for info in manifest.shards}
    # A lookalike is a shard file whose name was altered, as by a tool that drops `$`. Its frames can be checked
    # only if the shard's sidecar (its file in `meta/`) is whole.
    unsure = [shard.frames_path for index, shard in listed.items() if view.sidecar(index) in bad]
    names = {}
    for meant, path in view.others.items():
        if path in bad:
            bad[path].path = meant
        elif iteration_of(meant) in listed and path not in unsure:
            names[meant] = path
    if names:
        meant, path = next(iter(names.items()))
        count = counted(len(names), "shard file")
        found = f"{count} with other names match the manifest, such as {path.name}."
        plan.add(found, f"Rename them, as in {meant.name}.", _rename, names)

    left = list(bad.values())
    if small := {e.path: data for e in left if (data := _implied_file(listed[iteration_of(e.path)], e.path))}:
        action = f"Work {'them' if len(small) > 1 else 'it'} out again from the files in meta/."
        plan.add(plan.cause([error for error in left if error.path in small]), action, plan.write, small)
        left = [error for error in left if error.path not in small]

    stuck = {iteration_of(error.path) for error in left if "observation_ckpt" not in error.path.name}
    playable = [error for error in left if iteration_of(error.path) not in stuck]
    if playable and "start_state" not in manifest.missing:
        indices = {iteration_of(error.path) for error in playable}
        action = "Rebuild the frames on the emulator."
        plan.add(plan.cause(playable), action, partial(_rebuild, plan), indices)
        left = [error for error in left if error not in playable]
    return left


def _rename(names: Mapping[Path, Path]) -> None:
    for meant, path in names.items():
        move_file(path, meant)


def _implied_file(shard: Shard, path: Path) -> bytes | None:
    """Returns the bytes of a shard's file, if it follows from the sidecar and then has the manifest's checksum."""
    with contextlib.suppress(UserError, IndexError):
        (raw_rewards,) = shard.read_sidecar("raw_reward")
        for name, values in implied_arrays(shard.spec, shard.episode_rows, raw_rewards).items():
            is_named = path.name == shard_file_name(name, shard.info.index)
            if is_named and checksum(values) == shard.info.checksums[name]:
                return compress(npy_bytes(values))
    return None


def _rebuild(plan: Plan, indices: set[int]) -> None:
    from batch_rl.playback.replayer import replaying  # Loads ALE.
    from batch_rl.tools.rebuild import rebuild_shards

    run = plan.folder, plan.manifest
    with replaying(run, plan.named, plan.trust) as replayer:
        shards = [shard for shard in replayer.shards if shard.info.index in indices]
        expect_steps(sum(shard.info.steps for shard in shards))
        rebuild_shards(shards, replayer)


def redo(plan: Plan, faults: list[FileError]) -> None:
    """Plans for the next resume to play the damaged iterations again. Without an agent, it lists them as lost."""
    folder, manifest = plan.folder, plan.manifest
    if not manifest.settings:
        if faults:
            plan.lost.append(
                f"{plan.cause(faults)} No agent of batch_rl's played this data, so it cannot be made again. Restore "
                f"it from a copy, or go on without those shards: {plan.drop_command}"
            )
        return
    found = survey(folder, manifest, faults)
    if not found.redo or (not plan.trained and not faults):
        return
    # A resume and a launch check only quickly, so a file with a fault deep inside must be out of their way.
    damaged = [error.path for error in found.faults if isinstance(error, FileError) and not error.missing]

    def allow(redo: range) -> None:
        plan.set_aside(damaged)
        if len(redo) > 1:
            plan.write({folder.redo_permit: _PERMIT.encode()})

    action = f"Let the next resume play {numbered('iteration', found.redo)} again, and write what is lacking."
    if not found.checkpoint:
        action += " There is no earlier checkpoint to start from."
    plan.add(plan.cause(found.faults), action, allow, found.redo)
    plan.notes.append(RESUME)


def drop(plan: Plan, faults: list[FileError]) -> None:
    """Plans to give up the shards that are not whole.

    It gives up at most one more iteration if that lets the run resume from a checkpoint. Otherwise the run is kept
    only as data.
    """
    folder, before = plan.folder, plan.manifest
    broken = {iteration_of(error.path) for error in faults}
    after = dataclasses.replace(before, shards=tuple(s for s in before.shards if s.index not in broken))
    found = plan.cause(survey(folder, before, faults).faults if plan.trained else faults)
    if plan.trained:
        checkpoint = newest_checkpoint(folder, after, after.iterations)
        end = checkpoint.manifest.iterations if checkpoint else 0
        plan.trained = len(set(range(end, after.iterations)) - broken) <= 1
        if plan.trained:
            after = after.until(end)
        else:
            action = "Keep the run as data. No checkpoint near its end is left, so it cannot resume."
            plan.add(found, action, partial(_keep_as_data, plan), before)
            found = ""
    if dropped := broken | set(range(after.iterations, before.iterations)):
        files = [path for iteration, path in folder.iteration_files() if iteration >= after.iterations]
        files += [path for index in sorted(broken) for path in folder.shard_files(index)]
        action = f"Set the files of {numbered('iteration', dropped)} aside."
        plan.add(found, action, plan.set_aside, [*files, folder.redo_permit])
        plan.add("", "Take those iterations out of the manifest.", plan.write_manifest, after)
        plan.manifest = after


def _keep_as_data(plan: Plan, manifest: Manifest) -> None:
    folder = plan.folder
    plan.write({folder.spare_manifest: manifest_text(manifest).encode()})
    plan.set_aside([folder.redo_permit, *(path for _, path in numbered_files(folder.checkpoints))])
