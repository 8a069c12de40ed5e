"""Writes a run folder as a sequence of commits, each of which saves one iteration's files and then the manifest.

No finished file is ever deleted or overwritten. An iteration that is played again, because a checkpoint or a file of
its shard was lost, is written to a scratch folder and compared with the manifest. Only what the run lacks moves in.
"""

import contextlib
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from batch_rl.console.wording import numbered
from batch_rl.errors import UserError
from batch_rl.runs.checkpoints import Checkpoint, CheckpointRecord, load_checkpoint, save_checkpoint
from batch_rl.runs.platform import changes
from batch_rl.runs.policies import load_policy
from batch_rl.runs.survey import Survey, has_results, is_kept_as_data, survey
from batch_rl.storage.appender import Appender
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.faults import by_cause
from batch_rl.storage.files import atomic_write, command_for, install_and_tell
from batch_rl.storage.layout import RunFolder, numbered_files
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.metrics_file import Metrics
from batch_rl.storage.provenance import Platform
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
        self.folder = folder
        self._appender = Appender(folder, lock, wanted.with_progress_of(found or wanted), spare=False)
        planned = wanted.planned_iterations or 0
        resume = plan_resume(folder, self.manifest, planned)
        self._checkpoint, self._broken = resume.checkpoint, resume.broken
        # `todo` is the iterations to play. If they only replace lost files from the middle of the run, then
        # `fills_a_gap` is True, and the caller goes on with a new Store, which resumes from a newer checkpoint.
        done, redo = self.manifest.iterations, resume.redo
        self.fills_a_gap = bool(redo) and redo.stop < done
        self.todo = redo if self.fills_a_gap else range(redo.start if redo else done, max(done, planned))
        self.redo_note = None
        if redo:
            cause, which = by_cause(folder, resume.faults, advice=False)[0], numbered("iteration", redo)
            self.redo_note = f"{cause} Playing {which} again, which changes no finished file."
        self._next = redo.start  # The iteration after the checkpoint's.
        self._written: Manifest | None = None  # It lists the shard that is written but not yet committed.

    @property
    def manifest(self) -> Manifest:
        return self._appender.manifest

    def take_checkpoint(self) -> Checkpoint | None:
        """Hands over the checkpoint to start from. The store keeps no copy of it."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def begin(self, config_text: str) -> None:
        """Writes the manifest and the config, before the run trains any iteration."""
        self._appender.commit(self.manifest)
        with atomic_write(self.folder, self.folder.config) as file:
            file.write(config_text.encode())
        self._tidy()

    def add_shard(self, episodes: Sequence[EpisodeLog], platform: Platform) -> None:
        # A run that began without logging lives goes on without them, so that its shards repeat exactly.
        if not all("lives" in shard.checksums for shard in self.manifest.shards):
            for episode in episodes:
                del episode.lives[:]
        if self._next >= self.manifest.iterations:
            self._written = self._appender.write(episodes, platform)
            return
        # A shard that `repair` has given up is not listed, and stays given up.
        listed = next((info for info in self.manifest.shards if info.index == self._next), None)
        if listed and not self._appender.repeat(listed, episodes, mend=listed.index in self._broken):
            raise self._came_out_differently(platform)

    def check_loss(self, record: Metrics, metrics: Sequence[Metrics], platform: Platform) -> None:
        """Raises if an iteration that is played again has a different loss, which its shard alone might not show."""
        before = next((line for line in metrics if line["iteration"] == record["iteration"]), record)
        if before.get("loss") != record.get("loss"):
            raise self._came_out_differently(platform)

    def _came_out_differently(self, platform: Platform) -> UserError:
        made_by = self.manifest.platform_of(self._next)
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
        self._add(path, iteration, save, lambda: load_policy(path, iteration))

    def commit(self, record: CheckpointRecord, arrays: Mapping[str, Array]) -> None:
        """Writes the checkpoint and then the manifest. The iteration counts as finished once both are written."""
        iteration, manifest = self._next, self.manifest
        if iteration >= manifest.iterations:
            manifest = self._written or manifest.with_iteration(record.platform)
        self._add(
            self.folder.checkpoint(iteration),
            iteration,
            lambda folder: save_checkpoint(folder, manifest.until(iteration + 1), record, arrays),
            lambda: load_checkpoint(self.folder, manifest, iteration),
        )
        self._appender.commit(manifest)
        self._next, self._written = iteration + 1, None
        self._tidy()

    def _add(
        self,
        path: Path,
        iteration: int,
        save: Callable[[RunFolder], None],
        load: Callable[[], object],
    ) -> None:
        """Saves a policy or a checkpoint. One that is there is set aside, unless it is committed and it loads."""
        if not path.exists():
            save(self.folder)
            return
        if iteration < self.manifest.iterations:
            with contextlib.suppress(UserError):
                load()
                return
        save(scratch := self._appender.scratch)
        install_and_tell(self.folder, scratch.root / path.relative_to(self.folder.root), path)

    def _tidy(self) -> None:
        """Deletes the checkpoints before the last two iterations played, and any marker file that is obsolete."""
        for iteration, path in numbered_files(self.folder.checkpoints):
            if iteration < self._next - 2:
                path.unlink()
        if self._next >= self.manifest.iterations:
            self.folder.redo_permit.unlink(missing_ok=True)
            if self.folder.checkpoint(self._next - 1).exists():  # It holds a copy of the manifest.
                self.folder.spare_manifest.unlink(missing_ok=True)
