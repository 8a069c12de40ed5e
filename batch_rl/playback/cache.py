"""The cache: the frames of runs that are stored without them, in a folder for each shard and a file for each episode.

A file appears whole, and ends with its own checksum. Whatever is missing or damaged is made again, so any part of the
cache may be deleted at any time.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from batch_rl.errors import UserError
from batch_rl.storage.compression import crc32
from batch_rl.storage.records import to_fields
from batch_rl.storage.shard import Shard

CACHE = "BATCH_RL_CACHE"
# The disk is full, or someone has just emptied the cache.
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOENT)
# A process that has added nothing for this long is not waited for. It may be suspended.
_STALLED_SECONDS = 60


def cache_root() -> Path:
    return Path(os.environ.get(CACHE) or platformdirs.user_cache_dir("batch_rl")).expanduser().absolute()


class ShardCache:
    """One shard's folder in the cache. It is named for the shard's contents, so copies of a run share it."""

    def __init__(self, shard: Shard):
        contents = json.dumps([to_fields(shard.spec), shard.info.checksums], sort_keys=True)
        self._folder = cache_root() / "shards" / hashlib.sha256(contents.encode()).hexdigest()[:24]

    def path(self, name: str) -> Path:
        return self._folder / name

    def _ending(self, name: str, data: bytes) -> bytes:
        """The checksum covers the file's name too, in case files are mixed up."""
        return crc32(data, crc32(f"{self._folder.name}/{name}".encode())).to_bytes(4, "little")

    def read(self, name: str) -> bytes | None:
        """Returns what was written under this name, or None if that is missing or damaged."""
        try:
            whole = self.path(name).read_bytes()
        except OSError:
            return None
        data = whole[:-4]
        return data if whole[-4:] == self._ending(name, data) else None

    def write(self, name: str, data: bytes) -> bool:
        """Returns False if there is no room. Raises UserError if the cache cannot be written to at all."""
        partial = self.path(f"{uuid.uuid4().hex}.partial")
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(data + self._ending(name, data))
                partial.replace(self.path(name))
                return True
            finally:
                partial.unlink(missing_ok=True)
        return False

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _PASSING:
                raise UserError(
                    f"The data's frames must be made first, and the cache {cache_root()} cannot be written to: "
                    f"{error.strerror}. Set {CACHE} to a folder of your own."
                ) from error

    def claim(self, held: contextlib.ExitStack) -> bool:
        """Returns whether this process should make the shard's frames. It keeps others from it until `held` closes.

        A claim only saves work. So where the file system has no locks, every process gets one.
        """
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context(self.path("lock").open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                return True
            for left in self._folder.glob("*.partial"):  # By a process that was killed.
                left.unlink(missing_ok=True)
        return True

    def wait_for_claim(self, held: contextlib.ExitStack, on_wait: Callable[[], None]) -> None:
        """Waits for as long as the process that has the claim keeps adding files."""
        files, since = 0, time.monotonic()
        while time.monotonic() - since < _STALLED_SECONDS:
            with contextlib.ExitStack() as attempt:
                if self.claim(attempt):
                    held.push(attempt.pop_all())
                    return
            on_wait()
            time.sleep(0.2)
            if (now := len(list(self._folder.glob("*")))) != files:
                files, since = now, time.monotonic()
