"""An emulator process, and the pipe protocol that it shares with the pool.

A worker ends when its pipe closes, so it cannot outlive the pool, however the pool's process ends.
"""

import json
import mmap
import os
import signal
import struct
import sys

import numpy as np

from batch_rl.dataset._manifest import parse_spec
from batch_rl.envs._group import Group, slot_dtype
from batch_rl.errors import UserError

_PAIR = struct.Struct("<iI")
_END, ERROR = -1, -2  # In place of an emulator's number.


def send(descriptor: int, parts: dict[int, bytes]) -> None:
    """Writes a message: bytes by emulator number. Most are empty, and only say "go" or "done"."""
    data = b"".join([_PAIR.pack(key, len(part)) + part for key, part in (*parts.items(), (_END, b""))])
    while data:
        data = data[os.write(descriptor, data) :]


def receive(descriptor: int) -> dict[int, bytes]:
    """Reads a message. Raises EOFError if the other side is gone."""
    parts: dict[int, bytes] = {}
    while True:
        key, size = _PAIR.unpack(_read(descriptor, _PAIR.size))
        if key == _END:
            return parts
        parts[key] = _read(descriptor, size)


def _read(descriptor: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        piece = os.read(descriptor, size - len(data))
        if not piece:
            raise EOFError
        data += piece
    return data


def main() -> None:
    # Ctrl-C and schedulers signal the whole process group. The pool decides when its workers stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    job = json.loads(sys.argv[1])
    spec = parse_spec(job["spec"])
    slots = np.frombuffer(mmap.mmap(job["memory"], 0), slot_dtype(spec))
    try:
        try:
            group = Group(spec, job["noop_max"], slots, job["emulators"])
        except UserError as error:
            send(job["results"], {ERROR: str(error).encode()})
            return
        while True:
            send(job["results"], group.step(receive(job["commands"])))
    except (EOFError, BrokenPipeError):
        return


if __name__ == "__main__":
    main()
