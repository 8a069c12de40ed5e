"""Writes a folder under a temporary name, so that it appears whole or not at all."""

import contextlib
import glob
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from batch_rl.errors import UserError
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.files import WriteError, write_advice
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import Busy, RunLock


@contextlib.contextmanager
def staged_folder(destination: PathLike, sources: Sequence[Path]) -> Iterator[Path]:
    """Yields a hidden folder that is renamed to `destination` if the block succeeds, and removed if it fails.

    Meanwhile the folder `.NAME.partial` is locked as a run is. So the next call can remove what a killed one left,
    whatever its machine or process id.
    """
    final = full_path(destination).resolve()
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise UserError(f"{final} exists and is not an empty folder. Name a new one.")
    for source in sources:
        if final.is_relative_to(source.resolve()):
            raise UserError(f"{final} lies inside the source, {source}. Name a folder outside it.")
    holder = RunFolder(final.with_name(f".{final.name}.partial"))
    staging = final.with_name(f"{holder.root.name}-{uuid.uuid4().hex[:12]}")
    new_folders = [folder for folder in final.parents if not os.path.exists(folder)]
    is_ours = False
    try:
        with RunLock(holder, disposable=True) as lock:
            is_ours = True
            for left in final.parent.glob(f"{glob.escape(holder.root.name)}-*"):
                shutil.rmtree(left, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
            finally:
                lock.check()  # A successor has removed some of the files, whether or not the block noticed.
            staging.replace(final)
    except Busy:
        is_ours = False
        raise
    except (OSError, WriteError) as error:
        is_ours = True  # If it was the claim that could not be written, no other writer held the folder.
        cause = error.cause if isinstance(error, WriteError) else error
        raise UserError(
            f"Could not write {final}: {cause.strerror or cause}. Nothing of it was kept, and the source is "
            f"unchanged. {write_advice(cause)}"
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_ours:
            shutil.rmtree(holder.root, ignore_errors=True)
        for folder in new_folders:
            with contextlib.suppress(OSError):  # It stays if it holds anything.
                folder.rmdir()
