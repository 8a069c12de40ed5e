"""An emulator process. It takes a step whenever the pool sends it a message, and then answers.

Actions and frames pass through shared memory. A message holds only the start states of episodes, by emulator,
and so is nearly always empty. A worker ends when its pipe closes, so it cannot outlive the pool, however
the pool's process ends.
"""

import contextlib
import json
import mmap
import os
import signal
import sys
from multiprocessing.connection import Connection

import numpy as np

from batch_rl.envs.pool import Group, send_message, slot_dtype
from batch_rl.errors import UserError
from batch_rl.storage.manifest import parse_spec
from batch_rl.system.signals import STOP_SIGNALS
from batch_rl.usercode.modules import use_frozen_code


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
    spec = parse_spec(job["spec"])
    slots = np.frombuffer(mmap.mmap(job["memory"], 0), slot_dtype(spec))
    commands, results = Connection(job["commands"]), Connection(job["results"])
    with commands, results, contextlib.suppress(EOFError, ConnectionError):
        try:
            group = Group(spec, slots, job["emulators"])
        except UserError as error:
            send_message(results, error)
            return
        while True:
            send_message(results, group.step(commands.recv()))


if __name__ == "__main__":
    main()
