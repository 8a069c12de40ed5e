"""An emulator process. It takes a step whenever the pool sends it a message, and then answers.

It writes its steps and frames on the board, which is shared memory, and compresses the frames between ticks.
A worker writes no file, so its death loses nothing that was committed. It ends when its pipe closes, so it
cannot outlive the pool, however the pool's process ends.
"""

import contextlib
import json
import os
import pickle
import select
import signal
import sys
import time

from batch_rl.envs._group import Group
from batch_rl.envs.board import Board, Commands
from batch_rl.errors import UserError
from batch_rl.storage.manifest import parse_spec
from batch_rl.system.signals import STOP_SIGNALS
from batch_rl.usercode.modules import use_frozen_code

_POLL_SECONDS = 0.001


def _poll(poller: "select.poll") -> None:
    """Waits a little for the next message without sleeping, since waking a process delays both it and the sender."""
    until = time.perf_counter() + _POLL_SECONDS
    while not poller.poll(0) and time.perf_counter() < until:
        os.sched_yield()


def main() -> None:
    # Ctrl-C and schedulers signal the whole process group. The pool decides when its workers stop.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # Otherwise a worker that wakes takes the pool's core, before the pool has woken the other workers.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    use_frozen_code()
    job = json.loads(sys.argv[1])
    board = Board(parse_spec(job["spec"]), job["size"], job["logs"], job["memory"])
    with (
        contextlib.suppress(EOFError, pickle.UnpicklingError, ConnectionError),
        open(job["commands"], "rb") as commands,
        open(job["results"], "wb") as results,
    ):
        try:
            group = Group(board, job["emulators"])
        except UserError as error:
            pickle.dump(error, results)
            return
        poller = select.poll()
        poller.register(commands, select.POLLIN)
        while True:
            results.write(pickle.dumps(tuple(group.step(Commands(*pickle.load(commands))))))
            results.flush()
            group.compress_blocks()
            if job["polls"]:
                _poll(poller)


if __name__ == "__main__":
    main()
