"""Adds shards to a run. Training, `collect`, `derive`, `import` and `DatasetWriter` all write through this."""

import shutil
from collections.abc import Iterable, Sequence

from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.files import install_and_tell
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest, ShardInfo, write_manifest
from batch_rl.storage.migrations import lacks_running_checksums
from batch_rl.storage.provenance import UNKNOWN_PLATFORM, Platform
from batch_rl.storage.shard_writer import count_rows, write_shard


class Appender:
    """Writes a shard's files, and then the manifest that makes them count. It never overwrites a file.

    Args:
        folder: the run.
        lock: the folder's lock, which the caller holds. None is for a folder that no other process can know.
        manifest: what the run has so far.
        spare: whether to keep a second copy of the manifest. A run with checkpoints has one in each of those.
    """

    def __init__(self, folder: RunFolder, lock: RunLock | None, manifest: Manifest, *, spare: bool = True):
        self.folder, self.manifest = folder, manifest
        self._lock, self._spare = lock, spare
        self.scratch = RunFolder(folder.staging / "again")  # For files whose place in the run is taken.

    def write(
        self,
        episodes: Iterable[EpisodeLog],
        platform: Platform = UNKNOWN_PLATFORM,
        *,
        rows: int | None = None,
        index: int | None = None,
        first_row: int | None = None,
    ) -> Manifest:
        """Writes the files of a shard, and returns the manifest that lists it, for `commit`.

        A file that a crash left in the way is set aside, unless it has the same bytes.

        Args:
            episodes: whole episodes.
            platform: what played them.
            rows: the shard's rows, padding included. With this, `episodes` may be a generator, and only one
                episode's frames are then in memory at a time.
            index: the shard's number, if the run skips some.
            first_row: its place in the run's stream, if that skips rows.
        """
        if rows is None:
            episodes = list(episodes)
            rows = count_rows(episodes)
        index = self.manifest.iterations if index is None else index
        first_row = self.manifest.num_rows if first_row is None else first_row
        self._check_lock()
        in_the_way = any(path.exists() for path in self.folder.shard_files(index))
        target = self.scratch if in_the_way else self.folder
        shard = write_shard(target, self.manifest.environment, index, first_row, rows, episodes)
        if in_the_way:
            self._move_in(index)
        return self.manifest.with_iteration(platform, shard)

    def commit(self, manifest: Manifest) -> None:
        """Saves the manifest. Readers then see all that it lists."""
        self._check_lock()
        write_manifest(self.folder, manifest, spare=self._spare)
        self.manifest = manifest

    def repeat(self, listed: ShardInfo, episodes: Sequence[EpisodeLog], *, mend: bool) -> bool:
        """Returns whether these episodes make the shard that is `listed`. If so, `mend` replaces its damaged files."""
        spec, rows = self.manifest.environment, count_rows(episodes)
        sums = not lacks_running_checksums(
            self.manifest, listed.index
        )  # Its files must come out as they were.
        shard = write_shard(
            self.scratch, spec, listed.index, listed.first_row, rows, episodes, running_checksums=sums
        )
        same = shard.checksums == listed.checksums
        if same and mend:
            self._move_in(listed.index)
        shutil.rmtree(self.scratch.root)
        return same

    def _move_in(self, index: int) -> None:
        for new, path in zip(self.scratch.shard_files(index), self.folder.shard_files(index), strict=True):
            install_and_tell(self.folder, new, path)

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()
