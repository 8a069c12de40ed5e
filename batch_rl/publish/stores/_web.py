"""Reads a published dataset from a web server."""

import contextlib
import http.client
import os
import re
import ssl
from collections.abc import Sequence
from urllib.parse import quote, unquote_to_bytes

import requests
import urllib3

from batch_rl.console.address import Address
from batch_rl.errors import UserError
from batch_rl.publish.stores._base import CHUNK_BYTES, Chunks, Flaky, Missing, Spoilt, Store
from batch_rl.system.machine import library_versions


class WebStore(Store):
    """Sends the address's log-in and query with every request. A redirect to another host gets neither."""

    def __init__(self, address: Address, timeout: float, secrets: Sequence[str]):
        super().__init__(str(address), secrets)
        self._address, self._timeout = address, timeout
        self._session = requests.Session()
        # Sizes, ranges and checksums are of the bytes as they are stored.
        self._session.headers["Accept-Encoding"] = "identity"
        self._session.headers["User-Agent"] = f"batch_rl/{library_versions()['batch_rl']}"
        # An institution adds its own authorities to the system's certificates, which requests would not read.
        self._session.verify = ssl.get_default_verify_paths().cafile or True
        if address.login:
            user, _, password = address.login.partition(":")
            self._session.auth = requests.auth.HTTPBasicAuth(
                unquote_to_bytes(user), unquote_to_bytes(password)
            )

    def read(self, name: str, start: int = 0) -> Chunks:
        url = f"{self._address}/{quote(name)}?{self._address.query}".removesuffix("?")
        headers = {"Range": f"bytes={start}-"} if start else {}
        verify = os.environ.get("SSL_CERT_FILE") or None  # Given here, it wins over REQUESTS_CA_BUNDLE.
        with (
            self._failing("read", name),
            self._session.get(
                url, headers=headers, stream=True, timeout=self._timeout, verify=verify
            ) as reply,
        ):
            if start and reply.status_code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return
            if not reply.ok:
                raise self._refusal(name, reply)
            # A server may ignore the range, and send the whole file.
            part = re.match(r"bytes (\d+)-", reply.headers.get("Content-Range", ""))
            position = int(part[1]) if part else 0
            # Some servers compress unasked. Others call a .gz file's own compression an encoding.
            is_encoded = "gzip" in reply.headers.get("Content-Encoding", "") and not name.endswith(".gz")
            if position > start or (position and is_encoded):
                raise Spoilt(f"Could not read {self.where(name)}: the server sent another part of it.")
            while chunk := reply.raw.read1(CHUNK_BYTES, decode_content=is_encoded):
                if wanted := chunk[max(0, start - position) :]:
                    yield wanted
                position += len(chunk)

    def _refusal(self, name: str, reply: requests.Response) -> UserError:
        status, cause = reply.status_code, f"Could not read {self.where(name)}"
        if status == 404:
            return Missing(f"{cause}: it is not there.")
        text = f"{cause}: the server answered {status} {http.client.responses.get(status, 'with an error')}."
        wait = self._wait_asked(reply)
        if status in (408, 429) or status >= 500 or wait is not None:
            failure = Flaky(text)
            failure.wait = wait
            return failure
        if status not in (401, 403):
            return UserError(text)
        if self._address.query:
            return UserError(
                f"{text} The URL's signature may have expired, or may not cover every file of the folder."
            )
        if self._address.login:
            return UserError(f"{text} Check the user name and the password.")
        return UserError(
            f"{text} If it needs a log-in, put that in ~/.netrc, or write https://USER:PASSWORD@HOST/."
        )

    def _wait_asked(self, reply: requests.Response) -> float | None:
        with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError):
            return urllib3.Retry().get_retry_after(reply.raw)
        return None

    def _explain(self, error: Exception, verb: str) -> tuple[type[UserError], str]:
        causes: list[BaseException] = [error]  # The innermost is the plainest.
        while inner := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(inner)
        if isinstance(causes[-1], TimeoutError):
            return Flaky, f"the server sent nothing for {self._timeout:g} seconds"
        if any(isinstance(cause, http.client.IncompleteRead) for cause in causes):
            return Flaky, "the reply was cut off"
        if isinstance(causes[-1], ssl.SSLCertVerificationError):
            reason = self._quoted(causes[-1].verify_message)
            return (
                UserError,
                f"its certificate was refused ({reason}). To trust another authority, set SSL_CERT_FILE",
            )
        is_lasting = isinstance(error, ValueError | requests.TooManyRedirects)
        return UserError if is_lasting else Flaky, self._quoted(str(causes[-1])) or type(error).__name__
