"""Reads and writes a bucket, or whatever else fsspec can reach."""

import contextlib
from collections.abc import Mapping, Sequence

from batch_rl.console.address import Address
from batch_rl.errors import UserError, require
from batch_rl.publish.stores import Chunks, TransientError, WritableStore

# Each scheme's library, and the extra that installs it.
_GCS = ("gcsfs", "gcs")
_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": _GCS, "gcs": _GCS, "hf": ("huggingface_hub", "hf")}


class FsspecStore(WritableStore):
    def __init__(self, address: Address, options: Mapping[str, object], secrets: Sequence[str]):
        super().__init__(str(address), secrets)
        self._has_folders = address.scheme not in _LIBRARIES
        library, extra = _LIBRARIES.get(address.scheme, ("fsspec", "s3"))
        url, login = str(address), {}
        if address.query:
            raise UserError(
                f"Only a web server takes a query after {address}. A signed URL begins with https://."
            )
        if address.login and address.scheme == "s3":
            login = {"key": address.user, "secret": address.password}
        elif address.login and self._has_folders:  # As ftp:// and sftp://, which read the log-in themselves.
            url = f"{address.scheme}://{address.login}@{address.place}"
        elif address.login:
            raise UserError(f"{address} takes no log-in in its URL. Use --storage_option=token=...")
        require(library, extra)
        # A cached listing would hide what another process has written since.
        options = {"use_listings_cache": False, **login, **options}
        with self._failing("open", ""):
            self._files, self._root = require("fsspec", extra).url_to_fs(url, **options)

    def read(self, name: str, start: int = 0) -> Chunks:
        return self._read_file(name, start, lambda: self._files.open(f"{self._root}/{name}", "rb"))

    def write(self, name: str, data: bytes) -> None:
        """Uploads a file unless the store has one of its name and size, and checks that all of it arrived."""
        if self._size(name) == len(data):
            return
        target = f"{self._root}/{name}"
        with self._failing("write", name):
            if self._has_folders:  # The others would make a missing bucket.
                self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._files.pipe_file(target, data)
        if (size := self._size(name)) != len(data):
            raise TransientError(f"{self.where(name)} has {size} bytes after its upload, not {len(data)}.")

    def _size(self, name: str) -> int | None:
        """Returns a file's size, or None if it is absent. Unlike fsspec's `exists`, it raises if a request fails."""
        with self._failing("look for", name), contextlib.suppress(FileNotFoundError):
            return int(self._files.info(f"{self._root}/{name}")["size"])
        return None

    def _explain(self, error: Exception, verb: str) -> UserError:
        failure = super()._explain(error, verb)
        if isinstance(error, FileNotFoundError) and verb != "read":
            return UserError(f"its bucket or folder is not there ({failure})")
        if isinstance(error, PermissionError) or "credential" in str(failure).lower():
            return UserError(
                f"{failure}. Check your credentials. A public bucket needs --storage_option=anon=true"
            )
        return failure
