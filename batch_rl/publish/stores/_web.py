"""Reads a published dataset from a web server."""

import contextlib
import functools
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
from batch_rl.publish.stores import CHUNK_BYTES, Chunks, NotFound, RestartError, Store, TransientError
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
            user, _, password = map(unquote_to_bytes, address.login.partition(":"))
            self._session.auth = requests.auth.HTTPBasicAuth(user, password)

    def read(self, name: str, start: int = 0) -> Chunks:
        url = f"{self._address}/{quote(name)}?{self._address.query}".removesuffix("?")
        headers = {"Range": f"bytes={start}-"} if start else {}
        verify = os.environ.get("SSL_CERT_FILE") or None  # Given here, it wins over REQUESTS_CA_BUNDLE.
        get = functools.partial(self._session.get, stream=True, timeout=self._timeout, verify=verify)
        with self._failing("read", name), get(url, headers=headers) as reply:
            if start and reply.status_code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return
            reply.raise_for_status()
            # A server may ignore the range, and send the whole file.
            part = re.match(r"bytes (\d+)-", reply.headers.get("Content-Range", ""))
            position = int(part[1]) if part else 0
            # Some servers compress unasked. Others call a .gz file's own compression an encoding.
            is_encoded = "gzip" in reply.headers.get("Content-Encoding", "") and not name.endswith(".gz")
            if position > start or (position and is_encoded):
                raise RestartError(f"Could not read {self.where(name)}: the server sent another part of it.")
            while chunk := reply.raw.read1(CHUNK_BYTES, decode_content=is_encoded):
                if wanted := chunk[max(0, start - position) :]:
                    yield wanted
                position += len(chunk)

    def _explain(self, error: Exception, verb: str) -> UserError:
        if isinstance(error, requests.HTTPError) and error.response is not None:
            return self._refusal(error.response)
        causes: list[BaseException] = [error]  # The innermost is the plainest.
        while inner := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(inner)
        if isinstance(causes[-1], TimeoutError):
            return TransientError(f"the server sent nothing for {self._timeout:g} seconds")
        if any(isinstance(cause, http.client.IncompleteRead) for cause in causes):
            return TransientError("the reply was cut off")
        if isinstance(causes[-1], ssl.SSLCertVerificationError):
            reason = f"its certificate was refused ({self._quoted(causes[-1].verify_message)})"
            return UserError(f"{reason}. To trust another authority, set SSL_CERT_FILE")
        is_lasting = isinstance(error, ValueError | requests.TooManyRedirects)
        return (UserError if is_lasting else TransientError)(self._quoted(causes[-1]))

    def _refusal(self, reply: requests.Response) -> UserError:
        status, wait = reply.status_code, self._wait_asked(reply)
        reason = f"the server answered {status} {http.client.responses.get(status, 'with an error')}"
        if status == 404:
            return NotFound("it is not there")
        if status in (408, 429) or status >= 500 or wait is not None:
            return TransientError(reason, wait)
        if status not in (401, 403):
            return UserError(reason)
        if self._address.query:
            advice = "The URL's signature may have expired, or may not cover every file of the folder"
        elif self._address.login:
            advice = "Check the user name and the password"
        else:
            advice = "If it needs a log-in, put that in ~/.netrc, or write https://USER:PASSWORD@HOST/"
        return UserError(f"{reason}. {advice}")

    def _wait_asked(self, reply: requests.Response) -> float | None:
        with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError):
            return urllib3.Retry().get_retry_after(reply.raw)
        return None
