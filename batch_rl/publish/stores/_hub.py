"""Reads and writes a repository on the Hugging Face Hub. Only writing needs the Hub's library."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote

import requests

from batch_rl.console.address import Address, parse_address
from batch_rl.errors import UserError, require
from batch_rl.publish.stores import TransientError, WritableStore
from batch_rl.publish.stores._web import WebStore

if TYPE_CHECKING:
    from huggingface_hub import CommitOperationAdd

_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_FILES_PER_COMMIT = 100  # The Hub limits the rate of commits, and advises no more files than this in one.
_REPOSITORY = r"(?!buckets/)(?:(?P<kind>dataset|space|model)s/)?+(?P<id>[^/@]+/[^/@]+?)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_HF_PATH = re.compile(rf"{_REPOSITORY}(?:@{_REVISION})?(?:/(?P<folder>.*))?")
_PAGE_PATH = re.compile(
    rf"{_REPOSITORY}(?:\.git)?(?:/(?:tree|blob|resolve|raw)/{_REVISION}(?:/(?P<folder>.*))?|/.*)?"
)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class HubFolder(NamedTuple):
    endpoint: str
    kind: str  # "dataset", "model" or "space".
    id: str  # OWNER/NAME
    revision: str
    folder: str

    @property
    def repository(self) -> str:
        return self.id if self.kind == "model" else f"{self.kind}s/{self.id}"

    @property
    def files_url(self) -> str:
        parts = (self.endpoint, self.repository, "resolve", quote(self.revision, safe=""), quote(self.folder))
        return "/".join(parts).rstrip("/")


def hub_folder(address: Address, options: Mapping[str, object]) -> HubFolder | None:
    """Returns the folder that an hf:// address or any of a repository's pages stands for, and otherwise None."""
    named = options.get("endpoint") or os.environ.get("HF_ENDPOINT")
    endpoint = str(named or f"https://{_HOSTS[0]}").rstrip("/")
    host, _, path = address.place.partition("/")
    if address.scheme == "hf":
        match = _HF_PATH.fullmatch(address.place)
    elif str(address).startswith(f"{endpoint}/"):
        match = _PAGE_PATH.fullmatch(str(address).removeprefix(f"{endpoint}/"))
    else:
        match = _PAGE_PATH.fullmatch(path) if host.lower() in _HOSTS else None
    if not match:
        return None
    folder, revision = match["folder"] or "", unquote(match["revision"] or "main")
    folder = folder if address.scheme == "hf" else unquote(folder)
    return HubFolder(endpoint, match["kind"] or "model", match["id"], revision, folder)


def _saved_token() -> str | None:
    try:
        from huggingface_hub import get_token
    except ImportError:  # It is the library that saves a log-in.
        return os.environ.get("HF_TOKEN", "").strip()
    return get_token()


class HubStore(WebStore, WritableStore):
    """Uploads each file as it is written, and commits many at a time."""

    def __init__(
        self,
        address: Address,
        folder: HubFolder,
        options: Mapping[str, object],
        timeout: float,
        secrets: Sequence[str],
    ):
        token = address.password or address.user or options.get("token", True)
        self._token = str((_saved_token() if token is True else token) or "")
        if not (files := parse_address(folder.files_url)):
            raise UserError("HF_ENDPOINT must be a URL, such as https://huggingface.co.")
        super().__init__(files, timeout, [*secrets, self._token])
        self.name, self._folder = str(address), folder
        revision = "" if folder.revision == "main" else f"@{quote(folder.revision, safe='')}"
        self.public_url = f"hf://{folder.repository}{revision}/{folder.folder}".rstrip("/")
        self._account = folder.endpoint, self._token or False
        self._target = {"repo_id": folder.id, "repo_type": folder.kind, "revision": folder.revision}
        self._additions: list[CommitOperationAdd] = []
        if self._token:
            self._session.auth = self._with_token

    def _with_token(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def write(self, name: str, data: bytes) -> None:
        hub = require("huggingface_hub", "hf")
        with self._failing("write", name):
            addition = hub.CommitOperationAdd(f"{self._folder.folder}/{name}".lstrip("/"), data)
            # This sends a large file now and frees its memory. The Hub takes no bytes that it has already.
            hub.HfApi(*self._account).preupload_lfs_files(additions=[addition], **self._target)
        self._additions.append(addition)
        if len(self._additions) == _FILES_PER_COMMIT:
            self.commit()

    def commit(self) -> None:
        additions, self._additions = self._additions, []
        if additions:
            with self._failing("write", ""):
                api = require("huggingface_hub", "hf").HfApi(*self._account)
                api.create_commit(
                    operations=additions, commit_message="Add a batch_rl export", **self._target
                )

    def _refusal(self, reply: requests.Response) -> UserError:
        code, repository = reply.headers.get("X-Error-Code"), self._folder.id
        if code == "GatedRepo":
            then = "wait until its owner grants it" if self._token else _LOG_IN
            page = parse_address(f"{self._folder.endpoint}/{self._folder.repository}")
            return UserError(f"{repository} is gated. Ask for access at {page} and {then}")
        if code == "RevisionNotFound":
            return UserError(f"{repository} has no branch or revision '{self._folder.revision}'")
        if code == "RepoNotFound" or reply.status_code == 401:
            advice = f"If it is private, {_LOG_IN}"
            if self._token:
                advice = f"The token that was sent cannot read it. With one that can, {_LOG_IN}"
            return UserError(
                f"{repository} is private, or does not exist. {advice}. To export, create it first"
            )
        if reply.status_code == 403 and self._wait_asked(reply) is None:
            said = self._quoted(reply.headers.get("X-Error-Message", "Forbidden"))
            return UserError(f"the Hub refused ({said}). With a token that may read it, {_LOG_IN}")
        return super()._refusal(reply)

    def _wait_asked(self, reply: requests.Response) -> float | None:
        """Also reads the Hub's own header, which says in how many seconds a spent quota is renewed."""
        spent = re.search(r"\br=0;\s*t=(\d+)", reply.headers.get("RateLimit", ""))
        return float(spent[1]) if spent and reply.status_code == 429 else super()._wait_asked(reply)

    def _explain(self, error: Exception, verb: str) -> UserError:
        if verb == "read":
            return super()._explain(error, verb)
        reply = getattr(error, "response", None)
        if reply is None or reply.status_code not in (401, 403):
            return TransientError(self._quoted(error))
        said = self._quoted(getattr(error, "server_message", None) or reply.status_code)
        return UserError(
            f"the Hub refused ({said}). With a token that may write to {self._folder.id}, {_LOG_IN}"
        )
