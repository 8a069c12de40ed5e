"""Downloads files from a store. It goes on where a transfer broke off, and waits as long as a server asks.

urllib3's retries would not do. They end once a reply's body has begun, wait in one thread only, and cover no bucket.
"""

import contextlib
import hashlib
import io
import threading
import time

from batch_rl.console.output import say
from batch_rl.console.wording import format_duration
from batch_rl.errors import UserError
from batch_rl.publish._index import INDEX, File, is_web_page
from batch_rl.publish.stores import RestartError, Store, TransientError
from batch_rl.storage.records import MAX_JSON_BYTES

_PAUSES = (0.5, 2.0)  # Seconds before each further try that has got no further than those before it.
_MOST_WAITS = 8  # How often in a row a server may ask for a wait.
_LONGEST_WAIT = 900  # Seconds.


class Downloader:
    """Serves several threads at once. A wait that the server asks of one holds for all."""

    def __init__(self, store: Store):
        self._store = store
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._not_before = 0.0  # In `time.monotonic`.
        self.received = 0  # The bytes that have arrived of all files but the index.

    def stop(self) -> None:
        """Makes each download raise, as soon as it is not waiting for the server."""
        self._stopped.set()

    def index(self) -> bytes:
        out = io.BytesIO()
        self.download(INDEX, None, out)
        return out.getvalue()

    def download(self, name: str, expected: File | None, out: io.BufferedIOBase) -> None:
        """Completes a file in `out`, which may hold its beginning. Only the index has no `expected` checksum."""
        failures = waits = furthest = 0
        out.seek(0, io.SEEK_END)
        while True:
            self._pause(self._not_before - time.monotonic())
            try:
                self._append(name, expected, out)
                return
            except TransientError as error:
                if isinstance(error, RestartError):
                    out.truncate(out.seek(0))
                if out.tell() > furthest:
                    failures, waits, furthest = 0, 0, out.tell()
                if error.wait is not None and waits < _MOST_WAITS:
                    self._hold_off(error, max(error.wait, _PAUSES[0]))
                    waits += 1
                elif error.wait is None and failures < len(_PAUSES):
                    self._pause(_PAUSES[failures])
                    failures += 1
                else:
                    raise

    def _append(self, name: str, expected: File | None, out: io.BufferedIOBase) -> None:
        most = expected.size if expected else MAX_JSON_BYTES
        if out.tell() < most:
            with contextlib.closing(self._store.read(name, out.tell())) as chunks:
                while out.tell() <= most and (chunk := next(chunks, b"")):
                    self._pause(0)
                    out.write(chunk[: most + 1 - out.tell()])
                    out.flush()  # After Ctrl-C, this thread may never run again.
                    with self._lock:
                        self.received += len(chunk) if expected else 0
        if expected:
            _check(self._store.where(name), expected, out)
        elif out.tell() > most:
            raise UserError(f"{self._store.where(name)} is larger than the limit of {most >> 20} MB.")

    def _pause(self, seconds: float) -> None:
        if self._stopped.wait(max(0, seconds)):
            raise UserError("The download was stopped.")

    def _hold_off(self, error: TransientError, seconds: float) -> None:
        if seconds > _LONGEST_WAIT:
            raise TransientError(
                f"{error} It asks for a wait of more than {_LONGEST_WAIT // 60} minutes, so try later."
            )
        with self._lock:
            if time.monotonic() >= self._not_before:
                say(f"Waiting {format_duration(seconds)}, as {self._store.name} asks.", error=True)
            self._not_before = max(self._not_before, time.monotonic() + seconds)


def _check(where: str, expected: File, out: io.BufferedIOBase) -> None:
    size = out.tell()
    out.seek(0)
    is_page = is_web_page(out.read(1024))
    out.seek(0)
    if (hashlib.file_digest(out, "sha256").hexdigest(), size) == (expected.sha256, expected.size):
        return
    refused = f"{where} was refused"
    if is_page:
        raise RestartError(f"{refused}: the server sent a web page, such as a login or error page.")
    if size < expected.size:
        raise TransientError(f"{refused}: it is shorter than the index's {expected.size:,} bytes.")
    if size > expected.size:
        raise RestartError(f"{refused}: it is longer than the index's {expected.size:,} bytes.")
    raise RestartError(f"{refused}: its checksum is not the index's.")
