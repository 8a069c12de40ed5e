"""Opens the place that holds a published dataset: a folder, a web server, the Hub, or whatever fsspec can reach."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

from batch_rl.console.address import parse_address, refuse_mistyped_url
from batch_rl.errors import UserError
from batch_rl.publish._index import CARD, INDEX
from batch_rl.publish.stores._base import FolderStore, RestartError, Store, TransientError, WritableStore
from batch_rl.publish.stores._fsspec import FsspecStore
from batch_rl.publish.stores._hub import HubStore, hub_folder
from batch_rl.publish.stores._web import WebStore
from batch_rl.storage.discovery import full_path

__all__ = ["FolderStore", "RestartError", "Store", "TransientError", "WritableStore", "open_store"]

_OWN_FILE = re.compile(rf"/({re.escape(INDEX)}|{re.escape(CARD)})$")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|sig|connection", re.IGNORECASE)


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
    address = dataclasses.replace(address, place=_OWN_FILE.sub("", address.place))
    secrets = [address.login, address.password or address.user, address.query, unquote(address.query)]
    secrets += [
        value for name, value in options.items() if _SECRET_OPTION.search(name) and isinstance(value, str)
    ]
    if folder := hub_folder(address, options):
        return HubStore(address, folder, options, timeout, secrets)
    if address.scheme in ("http", "https"):
        _refuse_options(options)
        return WebStore(address, timeout, secrets)
    return FsspecStore(address, options, secrets)


def _refuse_options(options: Mapping[str, object]) -> None:
    if options:
        raise UserError("--storage_option is for stores such as s3://, and not for folders or web servers.")
