"""Finds what is wrong with a run, and decides what to do about each thing. Nothing is changed here."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from batch_rl.config.text import gin_text, split_gin_text
from batch_rl.dataset.discovery import PathLike
from batch_rl.dataset.faults import by_cause, unlisted_error
from batch_rl.dataset.files import FileError, command_for, move_file
from batch_rl.dataset.layout import RunFolder, iteration_of
from batch_rl.dataset.manifest import Manifest, manifest_text, read_manifest
from batch_rl.dataset.shard import Shard
from batch_rl.errors import UserError
from batch_rl.runs.metrics import read_metrics, write_metrics
from batch_rl.runs.set_aside import set_aside
from batch_rl.runs.survey import newest_checkpoint, survey
from batch_rl.system.progress import OnProgress
from batch_rl.system.wording import counted, numbered
from batch_rl.tools.repair._files import AsRenamed, derived, field_of, replace_file
from batch_rl.tools.repair._manifest import best_copy, from_settings, whole_policies, with_unlisted
from batch_rl.tools.verify import policy_faults, shard_faults

_PERMIT = """\
`batch-rl repair` wrote this file. It lets the next resume play finished iterations again, to make what the run has
lost. No finished file changes. The run removes this file once it has caught up.
"""


class Step(NamedTuple):
    found: str
    action: str
    apply: Callable[[], object]


def _for_each(entries: Mapping[Path, Any], action: Callable[[Path, Any], None]) -> Callable[[], object]:
    return lambda: list(itertools.starmap(action, entries.items()))


class Plan:
    """`steps` in order, what the run's files cannot tell (`unknown`), and what cannot be mended (`lost`, `notes`)."""

    def __init__(
        self, folder: RunFolder, named: PathLike, *, drop_lost: bool, trust: bool, on_progress: OnProgress
    ):
        self._folder, self._view = folder, AsRenamed.of(folder)
        self._named, self._drop_lost, self._trust, self._on_progress = named, drop_lost, trust, on_progress
        self.steps: list[Step] = []
        self.unknown: list[str] = []
        self.lost: list[str] = []  # Data. The run is not whole until the user acts.
        self.notes: list[str] = []
        if not (manifest := self._find_manifest()):
            return
        self._manifest = manifest
        self._trained = bool(manifest.settings) and (not folder.data_only or bool(manifest.source))
        left = self._mend_shards()
        if drop_lost:
            self._drop(left)
        else:
            self._redo(left)
        if self._trained:
            self._mend_the_rest()

    def _add(self, found: str, action: str, apply: Callable[[], object]) -> None:
        self.steps.append(Step(found, action, apply))

    def _cause(self, errors: Sequence[UserError]) -> str:
        return " ".join(by_cause(self._folder, errors, advice=False))

    def _set_aside(self, paths: Iterable[Path]) -> Callable[[], object]:
        paths = list(paths)
        return lambda: [set_aside(self._folder, path) for path in paths if path.exists()]

    def _write_manifest(self, manifest: Manifest) -> Callable[[], None]:
        def write() -> None:
            for path in (self._folder.manifest, *filter(Path.exists, [self._folder.spare_manifest])):
                replace_file(self._folder, path, manifest_text(manifest).encode())

        return write

    def _find_manifest(self) -> Manifest | None:
        folder, listed = self._folder, None
        found = "The manifest does not list all that the run has finished."
        try:
            listed = read_manifest(folder)
        except FileError as error:
            found = error.cause
        manifest, origin = best_copy(self._view, listed), "from the copy that the run holds"
        if (
            not manifest
            and not any(iteration for iteration, _ in folder.iteration_files())
            and not (folder.sidecar(0).exists() or folder.policy(0).exists())
        ):
            leavings = [
                path for path in (folder.manifest, *(p for _, p in folder.iteration_files())) if path.exists()
            ]
            if leavings:
                self._add(
                    f"{found} No iteration has finished.",
                    "Set the first files aside.",
                    self._set_aside(leavings),
                )
            return None
        if not manifest:
            manifest, origin = from_settings(folder, self.unknown), "from the run's settings and files"
        copied = manifest.iterations
        if manifest is not listed or unlisted_error(folder, copied):
            manifest = with_unlisted(self._view, manifest, self._drop_lost, self.unknown, self._on_progress)
        if manifest.shards and manifest.shards[-1].index >= copied:
            span = numbered("shard", range(copied, manifest.iterations))
            self.unknown.append(
                f"the checksums that {span} first had. The files are whole, and fit each other"
            )
        if manifest != listed:
            action = f"Rebuild the manifest {origin}, with {counted(manifest.iterations, 'iteration')}."
            self._add(found, action, self._write_manifest(manifest))
        return manifest

    def _mend_shards(self) -> list[UserError]:
        """Returns the faults that only playing their iterations again can mend."""
        folder, view, manifest = self._folder, self._view, self._manifest
        faults = shard_faults((view, manifest), self._on_progress)
        self.lost += by_cause(folder, [error for error in faults if not isinstance(error, FileError)])
        bad = {error.path: error for error in faults if isinstance(error, FileError)}
        listed = {info.index: Shard(view, manifest, info) for info in manifest.shards}
        # A lookalike's checksum can be checked only if its shard's sidecar is whole.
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
            self._add(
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
            self._add(
                self._cause([error for error in bad.values() if error.path in small]),
                "Work them out again from the sidecars."
                if len(small) > 1
                else "Work it out again from the sidecar.",
                _for_each(small, functools.partial(replace_file, folder)),
            )
        stuck = {iteration_of(error.path) for error in left}
        playable = [
            e for e in frames if iteration_of(e.path) not in stuck and "start_state" not in manifest.missing
        ]
        if playable and not self._drop_lost:
            indices = {iteration_of(error.path) for error in playable}
            self._add(
                self._cause(playable),
                "Rebuild the frames on the emulator.",
                functools.partial(self._rebuild, indices),
            )
            frames = [error for error in frames if error not in playable]
        return [*left, *frames]

    def _rebuild(self, indices: set[int]) -> None:
        from batch_rl.tools._replayer import Replayer, playing  # Loads ALE.
        from batch_rl.tools.rebuild import rebuild_shard

        run = self._folder, self._manifest
        with playing(run, self._named, self._trust), Replayer(run) as replayer:
            for done, shard in enumerate(shard for shard in replayer.shards if shard.info.index in indices):
                self._on_progress(done / len(indices), f"rebuilding shard {shard.info.index}")
                rebuild_shard(shard, replayer, lambda _: None)

    def _redo(self, faults: list[UserError]) -> None:
        folder, manifest = self._folder, self._manifest
        if not manifest.settings:
            drop = command_for("repair", folder, "--drop_lost")
            self.lost += [
                f"{self._cause(faults)} No agent of batch_rl's played this data, so it cannot be made again. "
                f"Restore it from a copy, or go on without those shards: {drop}"
            ] * bool(faults)
            return
        found = survey(folder, manifest, faults)
        if not found.redo or (not self._trained and not faults):
            return
        # A resume checks shards only quickly, so a file with a fault deep inside must be out of its way.
        damaged = [error.path for error in faults if isinstance(error, FileError) and not error.missing]

        def allow() -> None:
            self._set_aside(damaged)()
            if len(found.redo) > 1:
                folder.redo_permit.write_text(_PERMIT)

        action = (
            f"Let the next resume play {numbered('iteration', found.redo)} again, and write what is lacking."
        )
        self._add(self._cause(found.faults), action, allow)
        self.notes.append(
            "Run the training command again, on the same kind of machine, to finish the repair."
        )

    def _drop(self, faults: list[UserError]) -> None:
        """Gives up the shards that are not whole, and the iterations after the newest checkpoint that is left."""
        folder, before = self._folder, self._manifest
        broken = {iteration_of(error.path) for error in faults if isinstance(error, FileError)}
        after = dataclasses.replace(before, shards=tuple(s for s in before.shards if s.index not in broken))
        if self._trained:
            checkpoint = newest_checkpoint(folder, after, after.iterations)
            after = after.until(checkpoint.manifest.iterations if checkpoint else 0)
        dropped = broken | set(range(after.iterations, before.iterations))
        if not dropped:
            return
        files = [
            path
            for iteration, path in folder.iteration_files()
            if iteration >= after.iterations
            or (iteration in broken and path.parent in (folder.replay_logs, folder.meta))
        ]
        found = self._cause(survey(folder, before, faults).faults if self._trained else faults)
        self._add(found, f"Set the files of {numbered('iteration', dropped)} aside.", self._set_aside(files))
        self._add("", "Take those iterations out of the manifest.", self._write_manifest(after))
        self._manifest = after

    def _mend_the_rest(self) -> None:
        folder, manifest = self._folder, self._manifest
        faults = [error for error in policy_faults((folder, manifest)) if isinstance(error, FileError)]
        if damaged := [error for error in faults if not error.missing]:
            self._add(self._cause(damaged), "Set it aside.", self._set_aside(error.path for error in damaged))
        if newest := [error for error in faults if iteration_of(error.path) == manifest.iterations - 1]:
            self.notes.append(f"The next resume saves {newest[0].path.name} again.")
        if older := [iteration_of(error.path) for error in faults if error not in newest]:
            self.notes.append(
                f"Only a copy can bring back the policy of {numbered('iteration', older)}. The run resumes without."
            )

        text = folder.config.read_text("utf-8", "replace") if folder.config.exists() else ""
        # Only a file that has lost its end is replaced. Other edits are the user's own.
        if next(reversed(manifest.settings)) not in split_gin_text(text)[1]:
            policy = next(whole_policies(folder), None)
            imports = split_gin_text(policy.config_text if policy else text)[0]
            config = gin_text(imports, manifest.settings).encode()
            self._add(
                f"{folder.config} is {'cut short' if folder.config.exists() else 'missing'}.",
                "Write it again from the manifest.",
                lambda: replace_file(folder, folder.config, config),
            )

        checkpoint = newest_checkpoint(folder, manifest, manifest.iterations)
        lines = {line["iteration"]: line for line in read_metrics(folder)}
        if copies := {
            m["iteration"]: m
            for m in (checkpoint.earlier_metrics if checkpoint else ())
            if m["iteration"] not in lines
        }:
            self._add(
                f"{folder.metrics} lacks {numbered('iteration', copies)}.",
                "Restore the lines from the checkpoint.",
                lambda: write_metrics(folder, [line for _, line in sorted({**copies, **lines}.items())]),
            )
        if lacking := set(range(manifest.iterations - 1)) - set(lines) - set(copies):
            self.unknown.append(
                f"the metrics of {numbered('iteration', lacking)}, which TensorBoard's events may still have"
            )
