"""Writes a folder under a temporary name, so that it appears whole or not at all."""

import contextlib
import glob
import os
import shutil
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from batch_rl.dataset.discovery import PathLike, full_path
from batch_rl.errors import UserError


@contextlib.contextmanager
def staged_folder(destination: PathLike, sources: Sequence[Path]) -> Iterator[Path]:
    """Yields a hidden folder that is renamed to `destination` if the block succeeds, and removed if it fails."""
    final = full_path(destination).resolve()
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise UserError(f"{final} exists and is not an empty folder. Name a new one.")
    for source in sources:
        if final.is_relative_to(source.resolve()):
            raise UserError(f"{final} lies inside the source, {source}. Name a folder outside it.")
    prefix = f".{final.name}.partial-{socket.gethostname()}-"
    for stale in final.parent.glob(f"{glob.escape(prefix)}*"):  # Left by a conversion that was killed.
        if (pid := stale.name.removeprefix(prefix)).isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(stale, ignore_errors=True)
    staging = final.with_name(f"{prefix}{os.getpid()}")
    try:
        staging.mkdir(parents=True)
        yield staging
        staging.replace(final)
    except OSError as error:
        raise UserError(
            f"Could not write {final}: {error.strerror or error}. The source is unchanged."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
