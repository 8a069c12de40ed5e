"""Emulators that step together, in this process or in workers. The results are the same either way."""

import contextlib
import dataclasses
import itertools
import json
import os
import pickle
import subprocess
import sys
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from batch_rl.envs._group import Group
from batch_rl.envs.board import RESET, Board, Commands, Report
from batch_rl.errors import Crash, UserError
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.machine import nameless_file, usable_cores

# While the emulators step, the pool's own process works for about as long as this many steps take.
_OWN_STEPS = 2


def count_workers(requested: int | None, spec: EnvironmentSpec, num_envs: int, accelerator: bool) -> int:
    """Returns how many worker processes should run the emulators. With 0, they run in this process.

    Unless a number is `requested`, there is up to one per core. There are none on a single core, or for a Gymnasium
    environment, whose step usually costs less than a message to another process.
    """
    if requested is not None:
        return min(requested, num_envs)
    cores = usable_cores()
    # On a CPU, a lone emulator leaves the other cores to the learner.
    if spec.kind != "atari" or cores == 1 or (num_envs == 1 and not accelerator):
        return 0
    spare = cores if cores <= 4 else cores - cores // 4  # A large machine keeps cores for the sampler.
    return -(-num_envs // -(-num_envs // spare))  # The fewest that give the same emulators per worker.


def _shares(size: int, workers: int, crowded: bool) -> list[range]:
    """Divides the emulators among the workers. If they are `crowded`, the first shares its core with the pool."""
    own = _OWN_STEPS if crowded and size >= 2 * _OWN_STEPS * workers else 0
    ends = [(size + own) * (k + 1) // workers - own for k in range(workers)]
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


class Pool:
    """Steps `size` emulators together, in `workers` other processes or, if that is 0, in this one.

    Call `send`, do other work, and then call `receive`. The results are on the `board`. A pool that `logs` also
    compresses its episodes' frames. It is `eager` if a device does the learning, so that its workers may keep
    their cores busy while they wait.
    """

    def __init__(
        self, spec: EnvironmentSpec, size: int, workers: int = 0, *, logs: bool = False, eager: bool = False
    ):
        self.spec = spec
        self.size = size
        self._workers: list[_Worker] = []
        self._group: Group | None = None
        self._commands: Commands
        self._report: Report
        if workers:
            count = min(workers, size)
            with open(nameless_file(), "r+b") as file:
                self.board = Board(spec, size, logs, file.fileno())
                for emulators in _shares(size, count, crowded=eager and count >= usable_cores()):
                    self._workers.append(_Worker(self.board, file.fileno(), emulators, eager))
        else:
            self.board = Board(spec, size, logs)
            self._group = Group(self.board, range(size))

    def noops(self, emulator: int) -> int:
        """Returns the number of no-ops at the start of the episode that this emulator has just begun."""
        return self._commands.seeds[emulator] % (self.spec.noop_max + 1)

    def reset(self, seeds: ArrayLike, starts: dict[int, bytes] | None = None) -> dict[int, bytes]:
        """Begins an episode on every emulator, from `starts` where given. Returns the start states."""
        size, numbers = self.size, np.asarray(seeds, np.int64).tolist()
        self.send(Commands([RESET] * size, [0.0] * size, [0] * size, numbers, starts or {}))
        return self.receive().starts

    def send(self, commands: Commands) -> None:
        """Starts a step. Without workers it also takes it, though the board's tick stays as it is."""
        self._commands = commands
        if self._group:
            self._group.compress_blocks()
            self._report = self._group.step(commands)
            return
        self._report, message = Report({}, [], {}), pickle.dumps(commands[:])  # A plain tuple is quicker.
        for worker in self._workers:
            worker.send(message)

    def receive(self) -> Report:
        """Finishes the step."""
        for worker in self._workers:
            worker.add_to(self._report)
        self.board.tick += 1
        return self._report

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Worker:
    """The pool's end of a process that runs `_worker.py`."""

    def __init__(self, board: Board, memory: int, emulators: range, polls: bool):
        # Not the worker's standard streams, since an environment may print.
        (commands, to_worker), (from_worker, results) = os.pipe(), os.pipe()
        self._commands, self._results = os.fdopen(to_worker, "wb"), os.fdopen(from_worker, "rb")
        job = {
            "spec": dataclasses.asdict(board.spec),
            "size": board.size,
            "logs": board.logs,
            "emulators": list(emulators),
            "polls": polls,
            "memory": memory,
            "commands": commands,
            "results": results,
        }
        # A new interpreter: forking is unsafe once JAX is loaded, and `multiprocessing.Process` would import
        # the user's main script again. -P keeps a batch_rl in the working directory from taking our place.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "batch_rl.envs._worker", json.dumps(job)],
            stdin=subprocess.DEVNULL,
            pass_fds=(memory, commands, results),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        os.close(commands)
        os.close(results)

    def send(self, message: bytes) -> None:
        try:
            self._commands.write(message)
            self._commands.flush()
        except ConnectionError:
            return  # `add_to` then says why the worker ended.

    def add_to(self, report: Report) -> None:
        """Waits for the worker's part of a tick's report."""
        try:
            answer = pickle.load(self._results)
        except (EOFError, pickle.UnpicklingError):
            raise Crash(
                f"An emulator worker (process {self.process.pid}) died with status {self.process.wait()}. "
                "If the system killed it, free some memory. Run the same command again to continue."
            ) from None
        if isinstance(answer, UserError):
            raise answer
        report.starts.update(answer[0])
        report.blocks.extend(answer[1])
        report.finals.update(answer[2])

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._results.close()
        with contextlib.suppress(ConnectionError):
            self._commands.close()
