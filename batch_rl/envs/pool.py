"""Emulators that step together, in this process or in workers. The results are the same either way."""

import contextlib
import dataclasses
import json
import mmap
import os
import subprocess
import sys
from multiprocessing.connection import Pipe
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from batch_rl.envs import _worker
from batch_rl.envs.group import RESET, Group, slot_dtype
from batch_rl.errors import Crash, UserError
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.machine import nameless_file


class Pool:
    """Steps `size` emulators together, in `workers` other processes or, if that is 0, in this one.

    Call `send`, do other work, and then call `receive`. The results are in `frames`, `rewards` and the other public
    arrays, which have an entry per emulator and are valid until the next `send`.
    """

    def __init__(self, spec: EnvironmentSpec, size: int, workers: int = 0):
        self.spec = spec
        self.size = size
        self._workers: list[_Worker] = []
        self._group: Group | None = None
        self._starts: dict[int, bytes] = {}
        dtype = slot_dtype(spec)
        if workers:
            count = min(workers, size)
            with open(nameless_file(), "r+b") as file:
                file.truncate(size * dtype.itemsize)
                slots = np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)
                for k in range(count):
                    self._workers.append(_Worker(spec, file.fileno(), range(k, size, count)))
        else:
            slots = np.zeros(size, dtype)
            self._group = Group(spec, slots, range(size))
        self._actions, self._stuck, self._seeds = slots["action"], slots["stuck"], slots["seed"]
        self.frames: Array = slots["frame"]  # After the step: the final frame, if the episode ended.
        self.rewards: Array = slots["reward"]
        self.ended: Array = slots["ended"]
        self.truncated: Array = slots["truncated"]
        self.lost_life: Array = slots["lost_life"]
        self.lives: Array = slots["lives"]
        # These two are valid only for emulators whose episode has just begun.
        self.first_frames: Array = slots["first_frame"]
        self.first_lives: Array = slots["first_lives"]

    def noops(self, emulator: int) -> int:
        """Returns the number of no-ops at the start of the episode that this emulator has just begun."""
        return int(self._seeds[emulator]) % (self.spec.noop_max + 1)

    def reset(self, seeds: ArrayLike, starts: dict[int, bytes] | None = None) -> dict[int, bytes]:
        """Begins an episode on every emulator, from `starts` where given. Returns the start states."""
        self.send(RESET, 0, seeds, starts)
        return self.receive()

    def send(
        self, actions: ArrayLike, stuck: ArrayLike, seeds: ArrayLike, starts: dict[int, bytes] | None = None
    ) -> None:
        """Starts a step, given each emulator's action, number of sticky frames and seed.

        An emulator uses its seed only if it begins a new episode, which it does as soon as one ends.
        """
        self._actions[:], self._stuck[:], self._seeds[:] = actions, stuck, seeds
        self._starts = starts or {}
        for worker in self._workers:
            worker.send(self._starts)

    def receive(self) -> dict[int, bytes]:
        """Finishes the step. Returns the start state of each episode that has begun, by emulator."""
        if self._group:
            return self._group.step(self._starts)
        begun = {}
        for worker in self._workers:
            begun.update(worker.receive())
        return begun

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Worker:
    def __init__(self, spec: EnvironmentSpec, memory: int, emulators: range):
        # A two-way Pipe is a socket, which makes evaluation measurably slower than these two do.
        commands, self._commands = Pipe(duplex=False)
        self._results, results = Pipe(duplex=False)
        job = {
            "spec": dataclasses.asdict(spec),
            "emulators": list(emulators),
            "memory": memory,
            "commands": commands.fileno(),
            "results": results.fileno(),
        }
        # A new interpreter: forking is unsafe once JAX is loaded, and `multiprocessing.Process` would import
        # the user's main script again. -P keeps a batch_rl in the working directory from taking our place.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", _worker.__name__, json.dumps(job)],
            stdin=subprocess.DEVNULL,
            pass_fds=(memory, commands.fileno(), results.fileno()),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        commands.close()
        results.close()

    def send(self, starts: dict[int, bytes]) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` then says why the worker ended.
            _worker.send(self._commands, starts)

    def receive(self) -> dict[int, bytes]:
        try:
            answer = self._results.recv()
        except (EOFError, ConnectionError):
            raise Crash(
                f"An emulator worker (process {self.process.pid}) died with status {self.process.wait()}. "
                "If the system killed it, free some memory. Run the same command again to continue."
            ) from None
        if isinstance(answer, UserError):
            raise answer
        return answer

    def close(self) -> None:
        self._commands.close()
        self._results.close()
        self.process.kill()
        self.process.wait()
