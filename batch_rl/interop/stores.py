"""The places that hold a published dataset: a folder, a web server, or whatever fsspec can reach."""

import contextlib
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from batch_rl.dataset.discovery import full_path
from batch_rl.errors import UserError, require
from batch_rl.interop.published import INDEX

_CHUNK_BYTES = 2**18
_LIBRARIES = {
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "hf": ("huggingface_hub", "hf"),
}


class Flaky(UserError):
    """A transfer failed in a way that another try may not."""


class Store:
    """Reads and writes the files under one address. Every failure is a UserError that names the file.

    File names are relative to the address, and use forward slashes.
    """

    def __init__(self, address: str, options: Mapping[str, Any], timeout: float = 30):
        """Opens the store, passing `options` to fsspec. A web server may be silent for `timeout` seconds."""
        address = re.sub(r"^file://", "", address)
        match = re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", address)
        self.scheme = scheme = match[1].lower() if match else None  # None for a folder.
        self._timeout = timeout
        self._root = (address.rstrip("/") if scheme else str(full_path(address))).removesuffix(f"/{INDEX}")
        self.name = re.sub(r"://[^/]*:[^/]*@", "://", self._root)  # Without any password.
        self._on_web, self._files = scheme in ("http", "https"), None
        if scheme and not self._on_web:
            library, extra = _LIBRARIES.get(scheme, ("fsspec", "s3"))
            require(library, extra)
            with self._failing("open", ""):
                # A cached listing would hide what another process has written since.
                self._files, self._root = require("fsspec", extra).url_to_fs(
                    self._root, **{"use_listings_cache": False, **options}
                )
        elif options:
            raise UserError(
                "--storage_option is for stores such as s3://, and not for folders or web servers."
            )

    def where(self, name: str) -> str:
        return f"{self.name}/{name}".removesuffix("/")

    def read(self, name: str, most_bytes: int) -> Iterator[bytes]:
        """Yields a file's bytes in chunks. It stops one byte after `most_bytes`, however much more is sent."""
        left = most_bytes + 1
        with self._failing("read", name), self._open(name) as file:
            while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
                left -= len(chunk)
                yield chunk
            if left and getattr(file, "length", None):  # What a web server promised, and did not send.
                raise ConnectionError("the reply was cut off")

    def size(self, name: str) -> int | None:
        """Returns a file's size, or None if it is absent. Unlike fsspec's `exists`, it raises if a request fails."""
        with self._failing("look for", name), contextlib.suppress(FileNotFoundError):
            return int(self._writable.info(f"{self._root}/{name}")["size"])
        return None

    def write(self, name: str, path: Path) -> None:
        """Uploads a file, and checks that the store has all of it."""
        target = f"{self._root}/{name}"
        with self._failing("write", name):
            if self.scheme not in _LIBRARIES:  # Those have no folders, and would make a missing bucket.
                self._writable.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._writable.put(str(path), target)
        if (size := self.size(name)) != path.stat().st_size:
            raise Flaky(f"{self.where(name)} has {size} bytes after its upload, not {path.stat().st_size}.")

    @property
    def _writable(self) -> Any:
        if self._files is None:
            raise UserError(
                f"{self.name} cannot be written to. Export to a folder, and let the web server serve that."
            )
        return self._files

    def _open(self, name: str) -> IO[bytes]:
        if self._on_web:
            return urllib.request.urlopen(f"{self._root}/{urllib.parse.quote(name)}", timeout=self._timeout)
        return (self._files.open if self._files else open)(f"{self._root}/{name}", "rb")

    @contextlib.contextmanager
    def _failing(self, verb: str, name: str) -> Iterator[None]:
        """Turns any exception into a UserError, or `Flaky` if a retry may help. The libraries share no base class."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else 0
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            if isinstance(error, FileNotFoundError) or status == 404:
                reason = (
                    "it is not there" if verb == "read" else f"its bucket or folder is not there ({reason})"
                )
            elif isinstance(getattr(error, "reason", error), TimeoutError) and self._on_web:
                reason = f"the server sent nothing for {self._timeout:g} seconds"
            elif isinstance(error, PermissionError) or "credential" in reason.lower():
                reason += ". Check your credentials. A public bucket needs --storage_option=anon=true"
            refused = status in range(400, 429) and status != 408  # That one is the server's own time-out.
            lasting = refused or isinstance(error, FileNotFoundError | PermissionError | ValueError)
            raise (UserError if lasting else Flaky)(
                f"Could not {verb} {self.where(name)}: {reason}."
            ) from error
