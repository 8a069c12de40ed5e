"""Packs a run's files into one zip archive, and unpacks an archive that may come from anyone."""

import io
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

from batch_rl.errors import UserError
from batch_rl.publish._index import RUN_FILE, sha256_of
from batch_rl.storage.files import atomic_write, install
from batch_rl.storage.layout import RunFolder


def pack(contents: Iterable[tuple[str, bytes]]) -> tuple[str, bytes]:
    """Returns an archive's name and bytes. It has no time stamps, so the same run gives the same archive.

    It is named for its checksum, so a second try of an upload skips those that arrived and overwrites no others.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in contents:
            if RUN_FILE.fullmatch(name):
                archive.writestr(zipfile.ZipInfo(name), data)
    whole = buffer.getvalue()
    return f"run.{sha256_of(whole)[:12]}.zip", whole


def unpack(path: Path, folder: RunFolder, manifest_sha256: str, where: str) -> None:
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
