"""Writes Minari's HDF5 file in a process of its own, since HDF5 crashes the process in which a write has failed."""

import contextlib
import multiprocessing
import os
import resource
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from batch_rl.errors import UserError

if TYPE_CHECKING:
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

_PROBE_BYTES = 4 * 2**20  # More than HDF5 writes at once.


def write_episodes(storage: "MinariStorage", episodes: Iterable["EpisodeBuffer"]) -> None:
    """Adds the episodes to `storage`. If the disk refuses them it raises the OSError, and the files are spoilt."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(storage, theirs))
    process.start()
    theirs.close()
    failure = None
    try:
        for episode in episodes:
            ours.send(episode)
            if failure := ours.recv():
                break
    except (EOFError, ConnectionError):
        failure = "its process died. If the system killed it, free some memory and retry"
    finally:
        process.kill()  # Minari closes the file after each episode.
        process.join()
        ours.close()
    if failure:
        _write_more(storage.data_path / "main_data.hdf5")
        raise UserError(f"Minari could not write an episode: {failure}.")


def _write_more(path: Path) -> None:
    """Raises the disk's own error, if it has one. HDF5 hides that in a long text, or crashes without a word."""
    with path.open("ab") as file:
        file.write(os.urandom(_PROBE_BYTES))
        file.flush()
        os.fsync(file.fileno())


def _serve(storage: "MinariStorage", connection: Connection) -> None:
    """Answers each episode with None once it is written, or with the reason why it was not."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # HDF5 prints pages of errors as it fails.
    with contextlib.suppress(EOFError):  # The parent was killed.
        while True:
            episode = connection.recv()
            try:
                storage.update_episodes([episode])
            except Exception as error:
                connection.send(" ".join(repr(error).split())[:200])
            else:
                connection.send(None)
