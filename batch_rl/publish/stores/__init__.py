"""The places that hold a published dataset: a folder, a web server, the Hub, or whatever fsspec can reach."""

import abc
import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from batch_rl.console.address import parse_address, refuse_mistyped_url, without_secrets
from batch_rl.errors import UserError
from batch_rl.publish._index import CARD, INDEX
from batch_rl.storage.discovery import full_path

CHUNK_BYTES = 2**18
_MOST_REASON_CHARACTERS = 600
_OWN_FILE = re.compile(rf"/({re.escape(INDEX)}|{re.escape(CARD)})$")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|sig|connection", re.IGNORECASE)

Chunks = Generator[bytes, None, None]


class TransientError(UserError):
    """A transfer failed in a way that another try may not."""

    def __init__(self, message: str, wait: float | None = None):
        super().__init__(message)
        self.wait = wait  # The seconds for which the server asked to be left alone.


class RestartError(TransientError):
    """The bytes so far cannot be continued, so the next try must begin the file again."""


class NotFound(UserError):
    """The store was reached, and has no such file."""


class Store(abc.ABC):
    """Reads the files under one address. Every failure is a UserError that names the file and no secret.

    File names are relative to the address, and use forward slashes.
    """

    def __init__(self, name: str, secrets: Sequence[str] = ()):
        self.name, self._secrets = name, secrets

    def where(self, name: str) -> str:
        return f"{self.name}/{name}".removesuffix("/")

    @abc.abstractmethod
    def read(self, name: str, start: int = 0) -> Chunks:
        """Yields a file's bytes from `start` on, in chunks. A server may send them without end."""

    def beginning(self, name: str, size: int) -> bytes | None:
        """Returns a file's first `size` bytes, or None if it is absent."""
        data = b""
        try:
            with contextlib.closing(self.read(name)) as chunks:
                while len(data) < size and (chunk := next(chunks, b"")):
                    data += chunk
        except NotFound:
            return None
        return data[:size]

    def _read_file(self, name: str, start: int, open_file: Callable[[], IO[bytes]]) -> Chunks:
        with self._failing("read", name), open_file() as file:
            file.seek(start)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    @contextlib.contextmanager
    def _failing(self, verb: str, name: str) -> Iterator[None]:
        """Turns any exception into the UserError that `_explain` picks, since the libraries share no base class."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            failure = self._explain(error, verb)
            failure.args = (f"Could not {verb} {self.where(name)}: {failure}.",)
            raise failure from None  # The library's own exception may hold the whole URL.

    def _explain(self, error: Exception, verb: str) -> UserError:
        """Returns the kind of failure that a library's exception stands for. Its message is only the reason."""
        if isinstance(error, FileNotFoundError) and verb == "read":
            return NotFound("it is not there")
        is_lasting = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError | ValueError)
        return (UserError if is_lasting else TransientError)(self._quoted(error))

    def _quoted(self, said: object) -> str:
        """Returns a library's or a server's own words, on one line and without secrets."""
        words = without_secrets(str(said), self._secrets).split()
        return " ".join(words)[:_MOST_REASON_CHARACTERS].rstrip(".") or type(said).__name__


class WritableStore(Store):
    """A store that an export can be uploaded to."""

    public_url: str | None = None  # The address that a dataset card can give its readers.

    @abc.abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Uploads a file. It may appear only after `commit`, but never before a file that was written earlier."""

    def commit(self) -> None:
        """Makes all that was written appear, in a store where `write` does not."""


class FolderStore(WritableStore):
    """A local folder. A failed `write` raises the disk's own OSError, for `staged_folder` to word."""

    def __init__(self, root: Path):
        super().__init__(str(root))
        self.root = root

    def read(self, name: str, start: int = 0) -> Chunks:
        return self._read_file(name, start, lambda: (self.root / name).open("rb"))

    def write(self, name: str, data: bytes) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)


def open_store(text: str, options: Mapping[str, object], timeout: float = 30) -> Store:
    """Opens an export's folder, given its address or that of its index or card.

    The store's library gets `options`. A web server may be silent for `timeout` seconds.
    """
    text = text.removeprefix("file://")
    if not (address := parse_address(text)):
        if not os.path.exists(text):
            refuse_mistyped_url(text)
        _refuse_options(options)
        return FolderStore(Path(_OWN_FILE.sub("", str(full_path(text)))))
    # These build on this module, and load requests, which a folder should not wait for.
    from batch_rl.publish.stores._fsspec import FsspecStore
    from batch_rl.publish.stores._hub import HubStore, hub_folder
    from batch_rl.publish.stores._web import WebStore

    address = dataclasses.replace(address, place=_OWN_FILE.sub("", address.place))
    secrets = [address.login, address.password or address.user, address.query, unquote(address.query)]
    secrets += [v for name, v in options.items() if _SECRET_OPTION.search(name) and isinstance(v, str)]
    if folder := hub_folder(address, options):
        return HubStore(address, folder, options, timeout, secrets)
    if address.scheme in ("http", "https"):
        _refuse_options(options)
        return WebStore(address, timeout, secrets)
    return FsspecStore(address, options, secrets)


def _refuse_options(options: Mapping[str, object]) -> None:
    if options:
        raise UserError("--storage_option is for stores such as s3://, and not for folders or web servers.")
