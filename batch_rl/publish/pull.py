"""Fetches the runs of a published dataset. A file is installed only once its size and checksum match the index."""

import collections
import contextlib
import functools
import math
import multiprocessing
import os
import shutil
import zipfile
from collections.abc import Sequence
from multiprocessing.pool import IMapIterator, ThreadPool
from pathlib import Path

from batch_rl.console.progress import progress
from batch_rl.console.wording import format_bytes, plain
from batch_rl.dataset.games import find_game
from batch_rl.dataset.writer import require_empty
from batch_rl.errors import UserError
from batch_rl.publish._download import Downloader
from batch_rl.publish._index import INDEX, RUN_FILE, File, PublishedRun, parse_index, sha256_of
from batch_rl.publish.stores import Store, TransientError
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.files import atomic_write, install, write_failed
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest, read_manifest
from batch_rl.storage.shard import Shard

_THREADS = 8
_MOST_FRAME_BYTES = 2**24


class Pull:
    """Reads the index and checks the destination as it is built. It writes nothing until `fetch`."""

    def __init__(
        self, store: Store, destination: PathLike, games: Sequence[str] | None, seeds: Sequence[int] | None
    ):
        self._store, self.root = store, full_path(destination)
        self._downloader = Downloader(store)
        self.runs = self._chosen(parse_index(self._downloader.index(), store.where(INDEX)), games, seeds)
        self._todo = {run: self._lacking(run) for run in self.runs}
        self.download_bytes = sum(
            max(0, file.size - _size_of(self._partial(run, file)))
            for run, files in self._todo.items()
            for file in files
        )

    def _folder(self, run: PublishedRun) -> RunFolder:
        return RunFolder(self.root / run.place)

    def disk_bytes(self, frames: bool) -> int:
        """Returns how many more bytes the destination will hold, with or without the rebuilt `frames`."""
        return self.download_bytes + (sum(map(self._lacking_frame_bytes, self.runs)) if frames else 0)

    def _lacking_frame_bytes(self, run: PublishedRun) -> int:
        present = self._folder(run).replay_logs.glob("*observation*")
        return max(0, run.frame_bytes - sum(path.stat().st_size for path in present))

    def steps_without_frames(self) -> dict[str, int]:
        """Returns about how many steps of each game have yet to be rebuilt."""
        steps: collections.Counter[str] = collections.Counter()
        for run in self.runs:
            steps[run.game] += run.steps * self._lacking_frame_bytes(run) // max(1, run.frame_bytes)
        return steps

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    def fetch(self) -> list[Path]:
        """Downloads each run in turn. Returns their folders, which then have everything but the frames."""
        try:
            for run, files in self._todo.items():
                with RunLock(self._folder(run)):
                    self._fetch_run(run, files)
        except TransientError as error:
            raise UserError(f"{error} What has arrived is kept: run the same command to go on.") from error
        return [self._folder(run).root for run in self.runs]

    def _fetch_run(self, run: PublishedRun, files: Sequence[File]) -> None:
        folder = self._folder(run)
        # The manifest is first, so that a later pull knows the folder for its own.
        first = [file for file in files if run.is_packed or file.name == folder.manifest.name]
        self._download_all(run, first)
        if first and run.is_packed:
            _unpack(self._partial(run, first[0]), folder, run.manifest_sha256, self._store.where(run.place))
        manifest = self._checked_manifest(run)
        self._download_all(run, [file for file in files if file not in first])
        missing = folder.missing_files(info.index for info in manifest.shards)
        if lacking := [path.name for path in missing if "observation" not in path.name]:
            raise UserError(f"The export of {run.place} lacks {lacking[0]}. Tell its publisher.")
        if not folder.spare_manifest.exists():
            with atomic_write(folder, folder.spare_manifest) as spare:
                spare.write(folder.manifest.read_bytes())
        shutil.rmtree(folder.downloads, ignore_errors=True)

    def _chosen(
        self, runs: list[PublishedRun], games: Sequence[str] | None, seeds: Sequence[int] | None
    ) -> list[PublishedRun]:
        if games:
            names = {find_game(game, {plain(run.game) for run in runs}, self._store.name) for game in games}
            runs = [run for run in runs if run.game in names]
        if not seeds:
            return runs
        for game in dict.fromkeys(run.game for run in runs):
            there = [run.seed for run in runs if run.game == game]
            if absent := [seed for seed in seeds if seed not in there]:
                raise UserError(f"{self._store.name} has no seed {absent[0]} of {plain(game)}, only {there}.")
        return [run for run in runs if run.seed in seeds]

    def _lacking(self, run: PublishedRun) -> Sequence[File]:
        """Returns the files that are still to be fetched. Refuses a folder that holds anything but this run."""
        folder = self._folder(run)
        if not folder.manifest.exists():
            require_empty(folder)
            return run.files
        if sha256_of(folder.manifest) != run.manifest_sha256:
            where = self._store.where(run.place)
            raise UserError(f"{folder.root} holds another run than {where}. Name a new folder.")
        # The spare manifest is written last, so it marks a finished pull. A rebuild may have rewritten the files
        # in `meta/` since, so the run is checked against its manifest, and not against the index.
        if folder.spare_manifest.exists() and _is_sound(folder):
            return ()
        return [file for file in run.files if run.is_packed or not file.is_at(folder.root / file.name)]

    def _partial(self, run: PublishedRun, file: File) -> Path:
        """Returns where a file is downloaded. The name has its checksum, so no other version is ever continued."""
        return self._folder(run).downloads / f"{file.sha256[:16]}.{Path(file.name).name}"

    def _download_all(self, run: PublishedRun, files: Sequence[File]) -> None:
        """Downloads on several threads. Only this one installs files, so the others can be abandoned.

        A ThreadPoolExecutor would not do: Python waits for its threads at exit, however long a server is silent.
        """
        folder = self._folder(run)
        try:
            folder.downloads.mkdir(exist_ok=True)
            with ThreadPool(_THREADS) as pool:
                finished = pool.imap_unordered(functools.partial(self._download, run), files)
                for _ in files:
                    file = self._next(finished)
                    if not run.is_packed:  # A damaged file is set aside.
                        install(folder, self._partial(run, file), folder.root / file.name)
        except BaseException as error:
            self._downloader.stop()
            if not isinstance(error, OSError):
                raise
            shutil.rmtree(folder.downloads, ignore_errors=True)  # So that a disk does not stay full.
            raise write_failed(folder.root, error) from error

    def _next(self, finished: "IMapIterator[File]") -> File:
        while True:
            done, total = min(self._downloader.received, self.download_bytes), self.download_bytes
            progress(done / max(1, total), f"{format_bytes(done)} of {format_bytes(total)}")
            with contextlib.suppress(multiprocessing.TimeoutError):
                return finished.next(0.2)

    def _download(self, run: PublishedRun, file: File) -> File:
        with self._partial(run, file).open("a+b") as out:
            self._downloader.download((Path(run.place) / file.name).as_posix(), file, out)
            out.flush()
            os.fsync(out.fileno())
        return file

    def _checked_manifest(self, run: PublishedRun) -> Manifest:
        """Reads the fetched manifest, and checks it against the index, from which the user was shown the sizes."""
        manifest, where = read_manifest(self._folder(run)), self._store.where(run.place)
        spec = manifest.environment
        if (spec.game, manifest.seed, manifest.num_steps) != (run.game, run.seed, run.steps):
            raise UserError(f"The manifest of {where} is not of the run that the index lists.")
        if math.prod(spec.observation_shape) * spec.stack_size > _MOST_FRAME_BYTES:
            raise UserError(f"{where} claims frames of the shape {spec.observation_shape}.")
        return manifest


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _is_sound(folder: RunFolder) -> bool:
    manifest = read_manifest(folder)
    try:
        for info in manifest.shards:
            Shard(folder, manifest, info).read_all_but_frames()
    except UserError:
        return False
    return True


def _unpack(path: Path, folder: RunFolder, manifest_sha256: str, where: str) -> None:
    """Checks an archive that came from `where`, installs its files with the manifest first, and deletes it."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = sorted(archive.infolist(), key=lambda member: member.filename != folder.manifest.name)
            for member in members:
                if not RUN_FILE.fullmatch(member.filename) or member.compress_type != zipfile.ZIP_STORED:
                    raise ValueError(f"{member.filename[:80]!r} is not a plain file of a run")
            if sum(member.file_size for member in members) > path.stat().st_size:
                raise ValueError("its files are larger than it is")
            if sha256_of(archive.read(folder.manifest.name)) != manifest_sha256:
                raise ValueError("its manifest is not the index's")
            for member in members:
                with archive.open(member) as stream, atomic_write(folder, folder.staging / "member") as out:
                    shutil.copyfileobj(stream, out)
                install(folder, folder.staging / "member", folder.root / member.filename)
    except (zipfile.BadZipFile, ValueError, KeyError, RuntimeError, EOFError, OSError) as error:
        raise UserError(f"The archive of {where} was refused: {error}.") from error
    finally:
        path.unlink()
