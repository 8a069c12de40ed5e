"""Publishes runs without their frames, with an index and a dataset card, to a folder or to a store."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from batch_rl.config.text import gin_text, split_gin_text
from batch_rl.console.progress import tracked
from batch_rl.console.wording import counted, format_bytes
from batch_rl.errors import UserError
from batch_rl.publish._card import SUBSET_WARNING, card_text, subset_of
from batch_rl.publish._index import CARD, INDEX, PLACE, RUN_FILE, File, PublishedRun, index_text, sha256_of
from batch_rl.publish.anonymous import anonymous_manifest
from batch_rl.publish.stores import FolderStore, TransientError, WritableStore, open_store
from batch_rl.storage.files import parsing
from batch_rl.storage.manifest import Run, manifest_text
from batch_rl.storage.shard import Shard
from batch_rl.storage.staged_folder import staged_folder


def export_compact(
    runs: Mapping[str, Run], destination: str, pack: bool, options: Mapping[str, object]
) -> list[str]:
    """Writes a compact export, which is one without frames. Returns lines that say what was written.

    `runs` are keyed by their paths in the export. `destination` is a folder, or a store's address, whose library gets
    `options`. A store gets each run as one archive, and so does a folder with `pack`.
    """
    for place, (folder, manifest) in runs.items():  # `pull` must be able to restore each.
        if "start_state" in manifest.missing:
            raise UserError(
                f"{folder.root} has no emulator states, so its frames could never be rebuilt. Use another format."
            )
        if not PLACE.fullmatch(place):
            raise UserError(
                f"An index cannot list {place!r}. Rename it with only letters, digits, spaces and _-+=%,.()@ in it."
            )
    store = open_store(destination, options)
    if isinstance(store, FolderStore):
        with staged_folder(store.root, [folder.root for folder, _ in runs.values()]) as staging:
            return _write_export(runs, FolderStore(staging), store.name, pack)
    if not isinstance(store, WritableStore):
        raise UserError(
            f"{store.name} cannot be written to. Export to a folder, and let the server serve that."
        )
    if store.beginning(INDEX, 1) is not None:
        raise UserError(f"{store.name} already holds an export, which is never replaced. Name a new place.")
    try:
        return _write_export(runs, store, store.name, True)
    except TransientError as error:
        raise UserError(f"{error} Run the same command to go on.") from error


def _write_export(places: Mapping[str, Run], store: WritableStore, name: str, pack: bool) -> list[str]:
    """Writes the index last, so that nobody can pull half an export. Returns lines about it, by its `name`."""
    published = []
    for place, (folder, manifest) in tracked(places.items(), "exporting"):
        # Reading each shard also makes sure that no damage is published.
        shards = (Shard(folder, manifest, info) for info in tracked(manifest.shards, "exporting"))
        frame_bytes = sum(int(shard.read_all_but_frames().sum()) for shard in shards)
        published.append(_write_run(store, place, (folder, anonymous_manifest(manifest)), frame_bytes, pack))
    manifests = {place: manifest for place, (_, manifest) in places.items()}
    card = card_text(manifests, published, store.public_url).encode()
    readme = store.beginning(CARD, len(card))
    if readme is None:
        store.write(CARD, card)
    store.write(INDEX, index_text(published).encode())
    store.commit()

    steps, size = sum(run.steps for run in published), sum(run.download_bytes for run in published)
    in_place = "" if pack else " The folder also opens as it is, and makes them on first use."
    return [
        f"Wrote {name}: {counted(len(places), 'run')}, {steps:,} steps, {format_bytes(size)}, without frames. "
        f"`batch-rl pull` fetches and restores them.{in_place}",
        *([f"Note: {SUBSET_WARNING}"] if any(map(subset_of, manifests.values())) else []),
        "Its README.md is the dataset card. Add your licence, and how you would like to be cited."
        if readme in (None, card)
        else "Note: It already had a README.md, which was left as it was. An export to a folder has the dataset card.",
    ]


def _write_run(store: WritableStore, place: str, run: Run, frame_bytes: int, pack: bool) -> PublishedRun:
    files = []
    for name, data in [_archive(_contents(run))] if pack else _contents(run):
        store.write((Path(place) / name).as_posix(), data)
        if pack or RUN_FILE.fullmatch(name):
            files.append(File(name, len(data), sha256_of(data)))
    _, manifest = run
    checksum, game = sha256_of(manifest_text(manifest).encode()), manifest.environment.game
    return PublishedRun(place, game, manifest.seed, manifest.num_steps, frame_bytes, checksum, tuple(files))


def _contents(run: Run) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the bytes of each file of a run without its frames, in the order of their names."""
    folder, manifest = run
    written = dict.fromkeys((folder.manifest, folder.spare_manifest), manifest_text(manifest))
    if folder.config.exists():  # Written afresh, since a user may have added comments to it.
        with parsing(folder.config):
            imports, _ = split_gin_text(folder.config.read_text("utf-8", "replace"))
        written[folder.config] = gin_text(imports, manifest.settings)
    copied = [path for info in manifest.shards for path in folder.shard_files(info.index)[1:]]
    if folder.metrics.exists():
        copied.append(folder.metrics)
    for path in sorted([*written, *copied]):
        with parsing(path):
            data = written[path].encode() if path in written else path.read_bytes()
        yield path.relative_to(folder.root).as_posix(), data


def _archive(contents: Iterable[tuple[str, bytes]]) -> tuple[str, bytes]:
    """Returns the name and bytes of a zip archive of a run's files.

    It has no time stamps, and is named for its checksum. So a second try of an upload skips those that arrived.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in contents:
            if RUN_FILE.fullmatch(name):
                archive.writestr(zipfile.ZipInfo(name), data)
    whole = buffer.getvalue()
    return f"run.{sha256_of(whole)[:12]}.zip", whole
