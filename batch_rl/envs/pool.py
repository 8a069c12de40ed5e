"""Emulators that step together, in this process or in workers. The results are the same either way."""

import contextlib
import dataclasses
import json
import mmap
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from batch_rl.envs.emulator import Emulator
from batch_rl.errors import Crash, UserError
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array
from batch_rl.system.machine import nameless_file, usable_cores

IDLE, RESET = -1, -2  # Commands that take an action's place in a slot: do nothing, or begin an episode.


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
        self.truncated: Array = slots["truncated"]
        self.lost_life: Array = slots["lost_life"]
        self.lives: Array = slots["lives"]
        self.is_first: Array = slots["is_first"]  # The episode has yet to take a step.
        # These two are of the episode's first frame.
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


def slot_dtype(spec: EnvironmentSpec) -> np.dtype[Any]:
    """Returns the type of a slot, the record through which one emulator gets its command and gives its results."""
    frame = (spec.observation_dtype, spec.observation_shape)
    commands = [("action", "i8"), ("stuck", "i8"), ("seed", "i8")]
    results = [
        ("reward", "f8"),
        ("truncated", "?"),
        ("lost_life", "?"),
        ("lives", "i8"),
        ("is_first", "?"),
        ("first_lives", "i8"),
        ("frame", *frame),
        ("first_frame", *frame),
    ]
    return np.dtype([*commands, *results], align=True)


class Group:
    """Emulators that one process steps in turn, through slots that may be shared memory."""

    def __init__(self, spec: EnvironmentSpec, slots: Array, numbers: Sequence[int]):
        self._emulators = {number: Emulator(spec) for number in numbers}
        self._slots = {name: slots[name] for name in slots.dtype.names or ()}

    def step(self, starts: dict[int, bytes]) -> dict[int, bytes]:
        """Carries out each slot's command, and resets an emulator as soon as its episode ends.

        `starts` holds the states that RESET commands restore. Returns each new episode's start state, by emulator.
        """
        slots = self._slots
        begun = {}
        for i, emulator in self._emulators.items():
            action = slots["action"].item(i)
            if action == IDLE:
                continue
            begins = action == RESET
            if not begins:
                lives = emulator.lives()
                result = emulator.step(action, slots["stuck"].item(i))
                slots["lives"][i] = left = emulator.lives()
                slots["lost_life"][i] = left < lives
                slots["frame"][i], slots["reward"][i], begins, slots["truncated"][i] = result
            slots["is_first"][i] = begins
            if begins:
                slots["first_frame"][i], begun[i] = emulator.reset(slots["seed"].item(i), starts.get(i))
                slots["first_lives"][i] = emulator.lives()
        return begun


def send_message(pipe: Connection, message: object) -> None:
    """Sends a message. `pipe.send` would take ten times as long, since it builds a new pickler for each one."""
    pipe.send_bytes(pickle.dumps(message))


class _Worker:
    """The pool's end of a process that runs `_worker.py`."""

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
            [sys.executable, "-P", "-m", "batch_rl.envs._worker", json.dumps(job)],
            stdin=subprocess.DEVNULL,
            pass_fds=(memory, commands.fileno(), results.fileno()),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        commands.close()
        results.close()

    def send(self, starts: dict[int, bytes]) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` then says why the worker ended.
            send_message(self._commands, starts)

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
