"""Publishes runs without their frames, with an index and a dataset card, to a folder or to a store."""

import dataclasses
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from batch_rl.config.text import gin_text, split_gin_text
from batch_rl.dataset.files import write_failed
from batch_rl.dataset.index import Run
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import Manifest, write_manifest
from batch_rl.dataset.shard import Shard
from batch_rl.errors import UserError
from batch_rl.interop._card import CARD, card_text
from batch_rl.interop.published import INDEX, File, PublishedRun, index_text, is_place, is_run_file
from batch_rl.interop.stores import Store

OnShare = Callable[[float], None]

_QUOTED = re.compile(r"""(['"])(?:\\.|(?!\1).)*\1""")  # A string in a gin value.
_REMOVED = "a path, left out"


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
    published = [
        _write_run(place, run, folder / place, pack, _share_of(number, len(places), on_progress))
        for number, (place, run) in enumerate(places.items())
    ]
    (folder / CARD).write_text(card_text(places, published), encoding="utf-8")
    (folder / INDEX).write_text(index_text(published))
    return published


def export_to_store(
    places: dict[str, Run], store: Store, on_progress: OnShare
) -> tuple[list[PublishedRun], bool]:
    """Uploads each run as one archive, and the index last. Returns the runs, and whether the store has our card.

    An archive is named for its checksum, so a second try skips those that arrived and overwrites no others.
    """
    if store.size(INDEX) is not None:
        raise UserError(f"{store.name} already holds an export, which is never replaced. Name a new place.")
    published = []
    try:
        with tempfile.TemporaryDirectory(prefix="batch_rl_export_") as temporary:
            scratch = Path(temporary)
            for number, (place, run) in enumerate(places.items()):
                published.append(
                    _write_run(place, run, scratch, True, _share_of(number, len(places), on_progress))
                )
                (archive,) = published[-1].files
                name = (Path(place) / archive.name).as_posix()
                if store.size(name) != archive.size:
                    store.write(name, scratch / archive.name)
                (scratch / archive.name).unlink()
            (scratch / CARD).write_text(card_text(places, published), encoding="utf-8")
            (scratch / INDEX).write_text(index_text(published))
            before = store.size(CARD)
            if before is None:
                store.write(CARD, scratch / CARD)
            store.write(INDEX, scratch / INDEX)
            return published, before in (None, (scratch / CARD).stat().st_size)
    except OSError as error:
        raise write_failed(Path(tempfile.gettempdir()), error) from error


def _share_of(number: int, count: int, on_progress: OnShare) -> OnShare:
    return lambda share: on_progress((number + share) / count)


def _write_run(place: str, run: Run, target: Path, pack: bool, on_progress: OnShare) -> PublishedRun:
    folder = RunFolder(target / ".packing" if pack else target)
    frame_bytes = _copy_run(run, folder, on_progress)
    paths = {path.relative_to(folder.root).as_posix(): path for path in sorted(folder.root.rglob("*"))}
    files = tuple(File.of(path, name) for name, path in paths.items() if is_run_file(name))
    checksum = next(file.sha256 for file in files if file.name == folder.manifest.name)
    if pack:
        with zipfile.ZipFile(target / "run.zip", "w") as archive:
            for file in files:  # With no time stamps, so that the same run gives the same archive.
                archive.writestr(zipfile.ZipInfo(file.name), paths[file.name].read_bytes())
        shutil.rmtree(folder.root)
        whole = File.of(target / "run.zip", "")
        files = (dataclasses.replace(whole, name=f"run.{whole.sha256[:12]}.zip"),)
        (target / "run.zip").rename(target / files[0].name)
    manifest = run[1]
    return PublishedRun(
        place, manifest.environment.game, manifest.seed, manifest.num_steps, frame_bytes, checksum, files
    )


def _copy_run(run: Run, target: RunFolder, on_progress: OnShare) -> int:
    """Copies a run's data without its frames. Returns how many bytes the frames would have taken."""
    folder, manifest = run
    target.replay_logs.mkdir(parents=True)
    target.meta.mkdir()
    frame_bytes = 0
    for done, info in enumerate(manifest.shards):
        # Read before it is copied, so that damage is not published.
        frame_bytes += int(Shard(folder, manifest, info).read_all_but_frames().sum())
        for old, new in zip(
            folder.shard_files(info.index)[1:], target.shard_files(info.index)[1:], strict=True
        ):
            shutil.copyfile(old, new)
        on_progress((done + 1) / len(manifest.shards))
    manifest = _without_paths(manifest)
    if folder.config.exists():  # Written afresh, since a user may have added comments to it.
        imports, _ = split_gin_text(folder.config.read_text("utf-8", "replace"))
        target.config.write_text(gin_text(imports, manifest.settings), encoding="utf-8")
    if folder.metrics.exists():
        shutil.copyfile(folder.metrics, target.metrics)
    write_manifest(target, manifest, spare=True)
    target.staging.rmdir()
    return frame_bytes


def _without_paths(manifest: Manifest) -> Manifest:
    """Removes file paths, which reveal the user's machine. Checksums still identify any policy or data used."""

    def setting(name: str, value: str) -> str:
        if name == "Runner.behaviour_policy" and value != "None":
            return repr(_REMOVED)
        return value if name == "Environment.gym_id" else _QUOTED.sub(_unless_path, value)

    def record(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: _REMOVED if key == "path" else record(entry) for key, entry in value.items()}
        return [*map(record, value)] if isinstance(value, list) else value

    shards = (dataclasses.replace(shard, platform=record(shard.platform)) for shard in manifest.shards)
    settings = {name: setting(name, value) for name, value in manifest.settings.items()}
    return dataclasses.replace(manifest, settings=settings, shards=tuple(shards))


def _unless_path(text: re.Match[str]) -> str:
    return repr(_REMOVED) if re.search(r"[/\\~]", text[0]) else text[0]
