"""Runs functions in new processes, which leave Ctrl-C to their parent and never outlive it.

`multiprocessing` would not do. Forking is unsafe once JAX is loaded, and its other ways of starting a process run the
user's script again, and are refused inside a PyTorch loader's worker.
"""

import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from batch_rl.errors import Crash, UserError

Result = TypeVar("Result")


class Workers:
    """Up to `count` processes, each started when it first has work. Leaving the `with` block ends them at once."""

    def __init__(self, count: int):
        # Each thread waits for one process, which inherits its blocked SIGINT.
        self._threads = ThreadPoolExecutor(
            count, initializer=signal.pthread_sigmask, initargs=(signal.SIG_BLOCK, [signal.SIGINT])
        )
        self._processes: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}  # By thread.
        self._starting, self.is_closed = threading.Lock(), False

    def submit(self, function: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Calls a module's function in one of the processes. If that dies, the result raises `Crash`."""
        return self._threads.submit(self._call, function, arguments)

    def _call(self, function: Callable[..., Result], arguments: tuple[object, ...]) -> Result:
        try:
            connection = self._own_connection()
            connection.send((function, arguments))
            result, error = connection.recv()
        except (EOFError, ConnectionError):
            raise Crash(
                "A worker process died. If the system killed it, free some memory and retry."
            ) from None
        if error:
            raise error
        return result

    def _own_connection(self) -> Connection:
        with self._starting:
            if self.is_closed:
                raise EOFError
            if (thread := threading.get_ident()) not in self._processes:
                ours, theirs = Pipe()
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                        stdin=subprocess.PIPE,
                        pass_fds=[theirs.fileno()],
                        env={
                            **os.environ,
                            "PYTHONPATH": os.pathsep.join(sys.path),
                            "OPENBLAS_NUM_THREADS": "1",
                        },
                    )
                self._processes[thread] = process, ours
            return self._processes[thread][1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self.is_closed = True
        for process, _connection in self._processes.values():
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process, connection in self._processes.values():
            process.communicate()
            connection.close()


def serve(descriptor: int) -> None:
    """Is a worker's main function. The worker ends when its input closes, as that does however the parent ends."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    try:
        while True:
            connection.send(_outcome(*connection.recv()))
    except (EOFError, OSError):
        os._exit(0)


def _outcome(function: Callable[..., Any], arguments: tuple[object, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        if not isinstance(error, UserError):
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        return None, error
