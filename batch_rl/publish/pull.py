"""Fetches the runs of a published dataset. A file is installed only once its size and checksum match the index."""

import contextlib
import functools
import hashlib
import math
import multiprocessing
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from multiprocessing.pool import IMapIterator, ThreadPool
from pathlib import Path

from batch_rl.console.progress import OnProgress
from batch_rl.console.wording import format_bytes, plain
from batch_rl.dataset.games import find_game
from batch_rl.dataset.writer import require_empty
from batch_rl.errors import UserError
from batch_rl.publish._download import Downloader
from batch_rl.publish._index import INDEX, File, PublishedRun, is_run_file, parse_index
from batch_rl.publish.stores import Store
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.files import atomic_write, write_failed
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import Manifest, read_manifest
from batch_rl.storage.set_aside import install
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

    def folder(self, run: PublishedRun) -> RunFolder:
        return RunFolder(self.root / run.place)

    def disk_bytes(self, frames: bool) -> int:
        """Returns how many more bytes the destination will hold, with or without the rebuilt `frames`."""
        present = (path for run in self.runs for path in self.folder(run).replay_logs.glob("*observation*"))
        lacking = sum(run.frame_bytes for run in self.runs) - sum(path.stat().st_size for path in present)
        return self.download_bytes + frames * max(0, lacking)

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    def fetch(self, on_progress: OnProgress) -> Iterator[RunFolder]:
        """Downloads each run in turn, and yields its folder once it has everything but the frames."""
        for run, files in self._todo.items():
            folder = self.folder(run)
            with RunLock(folder):
                # The manifest is first, so that a later pull knows the folder for its own.
                first = [file for file in files if run.is_packed or file.name == folder.manifest.name]
                self._download_all(run, first, on_progress)
                if first and run.is_packed:
                    self._unpack(run, self._partial(run, first[0]))
                manifest = self._checked_manifest(run)
                self._download_all(run, [file for file in files if file not in first], on_progress)
                if lacking := _lacking_shard_files(folder, manifest):
                    raise UserError(f"The export of {run.place} lacks {lacking[0].name}. Tell its publisher.")
                if not folder.spare_manifest.exists():
                    with atomic_write(folder, folder.spare_manifest) as spare:
                        spare.write(folder.manifest.read_bytes())
                shutil.rmtree(folder.downloads, ignore_errors=True)
            yield folder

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
        folder = self.folder(run)
        if not folder.manifest.exists():
            require_empty(folder)
            return run.files
        if File.of(folder.manifest, "").sha256 != run.manifest_sha256:
            raise UserError(
                f"{folder.root} holds another run than {self._store.where(run.place)}. Name a new folder."
            )
        # The spare manifest is written last, so it marks a finished pull. A rebuild may have rewritten the files
        # in `meta/` since, so the run is checked against its manifest, and not against the index.
        if folder.spare_manifest.exists() and _is_sound(folder):
            return ()
        return [file for file in run.files if run.is_packed or not file.is_at(folder.root / file.name)]

    def _partial(self, run: PublishedRun, file: File) -> Path:
        """Returns where a file is downloaded. The name has its checksum, so no other version is ever continued."""
        return self.folder(run).downloads / f"{file.sha256[:16]}.{Path(file.name).name}"

    def _download_all(self, run: PublishedRun, files: Sequence[File], on_progress: OnProgress) -> None:
        """Downloads on several threads. Only this one installs files, so the others can be abandoned.

        A ThreadPoolExecutor would not do: Python waits for its threads at exit, however long a server is silent.
        """
        folder = self.folder(run)
        try:
            folder.downloads.mkdir(exist_ok=True)
            with ThreadPool(_THREADS) as pool:
                finished = pool.imap_unordered(functools.partial(self._download, run), files)
                for _ in files:
                    file = self._next(finished, on_progress)
                    if not run.is_packed:  # A damaged file is set aside.
                        install(folder, self._partial(run, file), folder.root / file.name)
        except BaseException as error:
            self._downloader.stop()
            if not isinstance(error, OSError):
                raise
            shutil.rmtree(folder.downloads, ignore_errors=True)  # So that a disk does not stay full.
            raise write_failed(folder.root, error) from error

    def _next(self, finished: "IMapIterator[File]", on_progress: OnProgress) -> File:
        while True:
            done, total = min(self._downloader.received, self.download_bytes), self.download_bytes
            on_progress(done / max(1, total), f"{format_bytes(done)} of {format_bytes(total)}")
            with contextlib.suppress(multiprocessing.TimeoutError):
                return finished.next(0.2)

    def _download(self, run: PublishedRun, file: File) -> File:
        with self._partial(run, file).open("a+b") as out:
            self._downloader.download((Path(run.place) / file.name).as_posix(), file, out)
            out.flush()
            os.fsync(out.fileno())
        return file

    def _unpack(self, run: PublishedRun, path: Path) -> None:
        folder = self.folder(run)
        try:
            with zipfile.ZipFile(path) as archive:
                members = sorted(
                    archive.infolist(), key=lambda member: member.filename != folder.manifest.name
                )
                for member in members:
                    if not is_run_file(member.filename) or member.compress_type != zipfile.ZIP_STORED:
                        raise ValueError(f"{member.filename[:80]!r} is not a plain file of a run")
                if sum(member.file_size for member in members) > path.stat().st_size:
                    raise ValueError("its files are larger than it is")
                if hashlib.sha256(archive.read(folder.manifest.name)).hexdigest() != run.manifest_sha256:
                    raise ValueError("its manifest is not the index's")
                for member in members:
                    with (
                        archive.open(member) as stream,
                        atomic_write(folder, folder.staging / "member") as out,
                    ):
                        shutil.copyfileobj(stream, out)
                    install(folder, folder.staging / "member", folder.root / member.filename)
        except (zipfile.BadZipFile, ValueError, KeyError, RuntimeError, EOFError) as error:
            raise UserError(f"The archive of {self._store.where(run.place)} was refused: {error}.") from error
        finally:
            path.unlink()

    def _checked_manifest(self, run: PublishedRun) -> Manifest:
        """Reads the fetched manifest, and checks it against the index, from which the user was shown the sizes."""
        manifest = read_manifest(self.folder(run))
        spec = manifest.environment
        if (spec.game, manifest.seed, manifest.num_steps) != (run.game, run.seed, run.steps):
            raise UserError(
                f"The manifest of {self._store.where(run.place)} is not of the run that the index lists."
            )
        if math.prod(spec.observation_shape) * spec.stack_size > _MOST_FRAME_BYTES:
            raise UserError(
                f"{self._store.where(run.place)} claims frames of the shape {spec.observation_shape}."
            )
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


def _lacking_shard_files(folder: RunFolder, manifest: Manifest) -> list[Path]:
    missing = folder.missing_files(info.index for info in manifest.shards)
    return [path for path in missing if "observation" not in path.name]
