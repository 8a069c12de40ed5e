"""Printing that carries on when nobody is reading, as after `| head`, and whatever the stream's encoding."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from batch_rl.console.wording import plain


class _Tolerant:
    def __init__(self, stream: TextIO):
        self._stream = stream

    def write(self, text: str) -> int:
        with self._unless_closed():
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                encoding = self._stream.encoding
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._unless_closed():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "wb") as nowhere:  # Or Python would fail to flush the stream as it exits.
                os.dup2(nowhere.fileno(), self._stream.fileno())


def tolerant(stream: TextIO) -> TextIO:
    """Returns `stream`, changed to escape what it cannot encode, and to drop its text once its reader has gone."""
    return cast(TextIO, _Tolerant(stream))


def say(text: str, *, error: bool = False) -> None:
    """Prints and flushes `text`, to standard error if `error` is set. A failure to print is ignored.

    Control characters other than newlines are escaped, since the text may come from someone else's files.
    """
    stream = sys.stderr if error else sys.stdout
    with contextlib.suppress(OSError, ValueError):  # A full disk, or a stream that the program has closed.
        print("\n".join(map(plain, text.split("\n"))), file=tolerant(stream), flush=True)
