"""Writes a run folder as a sequence of commits, each of which saves one iteration's files and then the manifest.

No finished file is ever deleted or overwritten. An iteration that is played again, because a checkpoint or a file of
its shard was lost, is written to a scratch folder and compared with the manifest. Only what the run lacks moves in.
"""

import contextlib
import dataclasses
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from batch_rl.console.output import say
from batch_rl.console.wording import numbered
from batch_rl.errors import UserError
from batch_rl.runs.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from batch_rl.runs.metrics import Record
from batch_rl.runs.platform import changes
from batch_rl.runs.policies import load_policy
from batch_rl.runs.survey import Survey, has_results, is_kept_as_data, survey
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.faults import by_cause
from batch_rl.storage.files import atomic_write, command_for
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest, ShardInfo, write_manifest
from batch_rl.storage.set_aside import install, set_aside
from batch_rl.storage.shard_writer import write_shard
from batch_rl.system.arrays import Array


def plan_resume(folder: RunFolder, manifest: Manifest, num_iterations: int) -> Survey:
    """Decides where a run resumes, and raises a UserError if it cannot.

    Playing more than one finished iteration again can take days. That is allowed only if the folder has a permit:
    the file `redo.txt`, which `batch-rl repair` writes.
    """
    found = survey(folder, manifest)
    if len(found.redo) <= 1 or folder.redo_permit.exists():
        return found
    as_data = is_kept_as_data(folder, manifest)
    saved = has_results(folder, manifest.iterations - 1)
    if manifest.iterations >= num_iterations and (saved or as_data) and not found.broken:
        return Survey(None, 0, frozenset(), found.faults)  # A complete run needs no checkpoint.
    if as_data and not found.broken:
        raise UserError(
            f"{folder.root} is kept as data, and has no checkpoint to resume from. Restore its checkpoints folder, "
            f"or let it play all its iterations again with: {shlex.join(['touch', str(folder.redo_permit)])}"
        )
    raise UserError(by_cause(folder, found.faults)[0])


class Store:
    """Writes each iteration's files into a run folder. The caller must hold the folder's lock."""

    def __init__(self, folder: RunFolder, lock: RunLock, wanted: Manifest, found: Manifest | None):
        self.folder, self._lock = folder, lock
        self._scratch = RunFolder(folder.staging / "again")
        self.manifest = wanted
        if found:
            source = wanted.source and {
                **wanted.source,
                "platforms": (found.source or {}).get("platforms", []),
            }
            self.manifest = dataclasses.replace(
                wanted, iterations=found.iterations, shards=found.shards, source=source
            )
        planned = wanted.planned_iterations or 0
        resume = plan_resume(folder, self.manifest, planned)
        self._checkpoint, self._broken = resume.checkpoint, resume.broken
        # `todo` is the iterations to play. If it only replaces lost files from the middle of the run, `jumps`
        # is True, and the caller then builds a new Store, which resumes from a newer checkpoint.
        done, redo = self.manifest.iterations, resume.redo
        self.jumps = bool(redo) and redo.stop < done
        self.todo = redo if self.jumps else range(redo.start if redo else done, max(done, planned))
        self.redo_note = _redo_note(folder, resume) if redo else None
        self._next = redo.start  # The iteration after the checkpoint's.
        self._new_shard: ShardInfo | None = None

    def take_checkpoint(self) -> Checkpoint | None:
        """Hands over the checkpoint to start from. The store keeps no copy of it."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def begin(self, config_text: str) -> None:
        """Writes the manifest and the config, before the run trains any iteration."""
        shutil.rmtree(self.folder.staging, ignore_errors=True)
        write_manifest(self.folder, self.manifest)
        with atomic_write(self.folder, self.folder.config) as file:
            file.write(config_text.encode())
        self._tidy()

    def add_shard(self, episodes: Sequence[EpisodeLog], platform: dict[str, Any]) -> None:
        index, folder = self._next, self.folder
        again = index < self.manifest.iterations or any(map(Path.exists, folder.shard_files(index)))
        target = self._scratch if again else folder
        # A run that began before lives were logged goes on without them, so that its shards repeat exactly.
        if not all("lives" in shard.checksums for shard in self.manifest.shards):
            for episode in episodes:
                del episode.lives[:]
        self._new_shard = write_shard(target, index, self.manifest.until(index).num_rows, episodes, platform)
        if index < self.manifest.iterations:
            self._check_repeated(self._new_shard)
        if again:
            for new, path in zip(target.shard_files(index), folder.shard_files(index), strict=True):
                if index >= self.manifest.iterations or index in self._broken:
                    self._install(new, path)
                else:
                    new.unlink()

    def _check_repeated(self, shard: ShardInfo) -> None:
        listed = next((info for info in self.manifest.shards if info.index == shard.index), None)
        if listed and listed.checksums != shard.checksums:
            shutil.rmtree(self._scratch.root)
            raise self._came_out_differently(shard.platform)

    def check_loss(self, record: Record, metrics: Sequence[Record], platform: dict[str, Any]) -> None:
        """Raises if an iteration that is played again has a different loss, which its shard alone might not show."""
        before = next((line for line in metrics if line["iteration"] == record["iteration"]), record)
        if before.get("loss") != record.get("loss"):
            raise self._came_out_differently(platform)

    def _came_out_differently(self, platform: dict[str, Any]) -> UserError:
        made_by = next((s.platform for s in self.manifest.stretches() if s.last >= self._next), {})
        cause = f"It was made with {'; '.join(changed)}. " if (changed := changes(made_by, platform)) else ""
        return UserError(
            f"Iteration {self._next} of {self.folder.root} came out differently this time, so its files stay as "
            f"they are. {cause}Resume with the machine and code that made it, or give up what was lost with: "
            f"{command_for('repair', self.folder, '--drop_lost')}"
        )

    def add_policy(self, iteration: int, save: Callable[[RunFolder], None]) -> None:
        """Saves the iteration's policy, unless a sound one is already committed.

        `save` must write the policy into the run folder that it is given.
        """
        path = self.folder.policy(iteration)
        if not path.exists():
            save(self.folder)
        elif iteration >= self.manifest.iterations or not _works(lambda: load_policy(path, iteration)):
            save(self._scratch)
            self._install(self._scratch.policy(iteration), path)

    def commit(
        self,
        platform: dict[str, Any],
        record: Mapping[str, Any],
        arrays: Mapping[str, Array],
        metrics: Sequence[Record],
    ) -> None:
        """Writes the checkpoint and then the manifest. The iteration counts as finished once both are written."""
        folder, iteration, manifest = self.folder, self._next, self.manifest
        if is_new := iteration >= manifest.iterations:
            shard = self._new_shard
            manifest = manifest.with_shard(shard) if shard else manifest.with_offline_iteration(platform)
        path = folder.checkpoint(iteration)
        if path.exists() and (is_new or not _works(lambda: load_checkpoint(folder, manifest, iteration))):
            self._report_set_aside(set_aside(folder, path))
        if not path.exists():
            record = {**record, "platform": platform}
            save_checkpoint(folder, manifest.until(iteration + 1), record, arrays, metrics)
        self._lock.check()
        if is_new:
            write_manifest(folder, manifest)
        self.manifest, self._next = manifest, iteration + 1
        self._tidy()

    def _tidy(self) -> None:
        """Deletes the checkpoints before the last two iterations played, and any marker file that is obsolete."""
        for iteration, path in numbered_files(self.folder.checkpoints):
            if iteration < self._next - 2:
                path.unlink()
        if self._next >= self.manifest.iterations:
            self.folder.redo_permit.unlink(missing_ok=True)
            if self.folder.checkpoint(self._next - 1).exists():  # It holds a copy of the manifest.
                self.folder.spare_manifest.unlink(missing_ok=True)

    def _install(self, new: Path, path: Path) -> None:
        if old := install(self.folder, new, path):
            self._report_set_aside(old)

    def _report_set_aside(self, path: Path) -> None:
        say(f"Note: A damaged or unfinished file was in the way. It is now {path}")


def _redo_note(folder: RunFolder, resume: Survey) -> str:
    cause = by_cause(folder, resume.faults, advice=False)[0]
    return f"{cause} Playing {numbered('iteration', resume.redo)} again, which changes no finished file."


def _works(load: Callable[[], object]) -> bool:
    with contextlib.suppress(UserError):
        load()
        return True
    return False
