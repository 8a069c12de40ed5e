"""Publishes runs without their frames, with an index and a dataset card, to a folder or to a store."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from batch_rl.config.text import gin_text, split_gin_text
from batch_rl.errors import UserError
from batch_rl.publish.anonymous import anonymous_manifest
from batch_rl.publish.card import card_text
from batch_rl.publish.published import CARD, INDEX, File, PublishedRun, index_text, is_place, is_run_file
from batch_rl.publish.stores import Flaky, WritableStore
from batch_rl.sampling.index import Run
from batch_rl.storage.files import parsing
from batch_rl.storage.manifest import manifest_text
from batch_rl.storage.shard import Shard

OnShare = Callable[[float], None]
Write = Callable[[str, bytes], None]  # Takes a file's path in the export, and its contents.


def places_of(runs: Sequence[Run], root: Path) -> dict[str, Run]:
    """Returns the runs, keyed by their folders' paths in the export. Refuses any that `pull` could not restore."""
    places = {folder.root.relative_to(root).as_posix(): (folder, manifest) for folder, manifest in runs}
    for place, (folder, manifest) in places.items():
        if "start_state" in manifest.missing:
            raise UserError(
                f"{folder.root} has no emulator states, so its frames could never be rebuilt. Use another format."
            )
        if not is_place(place):
            raise UserError(
                f"An index cannot list {place!r}. Rename it with only letters, digits, spaces and _-+=%,.()@ in it."
            )
    return places


def export_to_folder(
    places: dict[str, Run], folder: Path, pack: bool, on_progress: OnShare
) -> list[PublishedRun]:
    def write(name: str, data: bytes) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)

    published = _write_runs(places, write, pack, on_progress)
    write(CARD, card_text(places, published, None).encode())
    write(INDEX, index_text(published).encode())
    return published


def export_to_store(
    places: dict[str, Run], store: WritableStore, on_progress: OnShare
) -> tuple[list[PublishedRun], bool]:
    """Uploads each run as one archive, and the index last. Returns the runs, and whether the store has our card.

    An archive is named for its checksum, so a second try skips those that arrived and overwrites no others.
    """
    if store.beginning(INDEX, 1) is not None:
        raise UserError(f"{store.name} already holds an export, which is never replaced. Name a new place.")
    try:
        published = _write_runs(places, store.write, True, on_progress)
        card = card_text(places, published, store.public_url).encode()
        before = store.beginning(CARD, len(card))
        if before is None:
            store.write(CARD, card)
        store.write(INDEX, index_text(published).encode())
        store.commit()
    except Flaky as error:
        raise UserError(f"{error} Run the same command to go on.") from error
    return published, before in (None, card)


def _write_runs(places: dict[str, Run], write: Write, pack: bool, on_progress: OnShare) -> list[PublishedRun]:
    published = []
    for number, (place, (folder, manifest)) in enumerate(places.items()):
        frame_bytes = 0
        for done, info in enumerate(manifest.shards, 1):  # So that damage is not published.
            frame_bytes += int(Shard(folder, manifest, info).read_all_but_frames().sum())
            on_progress((number + done / len(manifest.shards)) / len(places))
        public = anonymous_manifest(manifest)
        contents = _contents((folder, public))
        files = []
        for name, data in [_packed(contents)] if pack else contents:
            write((Path(place) / name).as_posix(), data)
            if pack or is_run_file(name):
                files.append(File(name, len(data), _sha256(data)))
        checksum = _sha256(manifest_text(public).encode())
        game, steps = manifest.environment.game, manifest.num_steps
        published.append(PublishedRun(place, game, manifest.seed, steps, frame_bytes, checksum, tuple(files)))
    return published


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


def _packed(contents: Iterator[tuple[str, bytes]]) -> tuple[str, bytes]:
    """Returns an archive's name and bytes. It has no time stamps, so the same run gives the same archive."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in contents:
            if is_run_file(name):
                archive.writestr(zipfile.ZipInfo(name), data)
    whole = buffer.getvalue()
    return f"run.{_sha256(whole)[:12]}.zip", whole


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
