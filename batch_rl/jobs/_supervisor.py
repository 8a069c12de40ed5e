"""Runs jobs as child processes on this machine: shares out cores and GPUs, and resumes those that crash."""

import collections
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from batch_rl.jobs._data import changed_data
from batch_rl.jobs._job import Job, update_record
from batch_rl.jobs.resources import Slots
from batch_rl.program import LAUNCHER_PIPE, REFUSED
from batch_rl.storage.files import write_failed
from batch_rl.system.gpus import RUNS_PER_DEVICE, Gpus
from batch_rl.system.machine import CORES_PER_RUN, RUNS_PER_HOST, core_ids, usable_cores
from batch_rl.system.signals import STOP_SIGNALS
from batch_rl.usercode.modules import FROZEN_CODE, same_batch_rl

_POLL_SECONDS = 0.2
_STOP_SECONDS = 30  # A job gets this long to finish a commit before it is killed.


class _Running(NamedTuple):
    job: Job
    process: "subprocess.Popen[bytes]"
    cores: list[int]  # Those that it is pinned to, if any.
    gpu: str | None
    log_start: int


@contextlib.contextmanager
def _pinned(cores: Sequence[int]) -> Iterator[None]:
    """Pins this thread to `cores` during the block, so that a child process started there sees only those cores."""
    if sys.platform != "linux" or not cores:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Supervisor:
    """Runs each of `jobs`, as many at a time as `slots` allows."""

    def __init__(self, jobs: Sequence[Job], slots: Slots, gpus: Gpus, max_retries: int):
        self._waiting = collections.deque(jobs)
        self._slots, self._gpus, self._max_retries = slots, gpus, max_retries
        self._cores = usable_cores()
        # Jobs on an accelerator often wait for it, and so can share cores. Others do only if there are too few.
        self._share_cores = gpus.usable or slots.parallel > self._cores
        # If only some of the cores in view are ours, nothing says which, and other jobs might pick the same ones.
        self._pins = core_ids() if not self._share_cores and self._cores == len(core_ids()) else []
        self._running: list[_Running] = []
        self.tries: collections.Counter[Job] = collections.Counter()
        self.failed: dict[Job, str] = {}  # Each failed job, with the reason.
        self.stopped: list[Job] = []  # The jobs that a signal from outside the launcher stopped.

    def run(self, on_poll: Callable[[], None] = lambda: None) -> None:
        """Returns when every job has ended. If `on_poll` raises, the jobs are stopped first."""
        # Each job watches this pipe, which closes however the launcher ends.
        pipe, keep_open = os.pipe()
        try:
            while self._waiting or self._running:
                while self._waiting and self._has_room(self._waiting[0]):
                    self._start(self._waiting.popleft(), pipe)
                time.sleep(_POLL_SECONDS)
                on_poll()
                for entry in [entry for entry in self._running if entry.process.poll() is not None]:
                    self._running.remove(entry)
                    self._ended(entry)
        finally:
            self._stop()
            os.close(pipe)
            os.close(keep_open)

    def _stop(self) -> None:
        for entry in self._running:
            entry.process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for entry in self._running:
            try:
                entry.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                entry.process.kill()
                entry.process.wait(_STOP_SECONDS)

    def _core_count(self, job: Job) -> int:
        return min(job.cores or self._slots.cores, self._cores)

    def _has_room(self, job: Job) -> bool:
        taken = sum(self._core_count(entry.job) for entry in self._running)
        return len(self._running) < self._slots.parallel and (
            self._share_cores or taken + self._core_count(job) <= self._cores
        )

    def _start(self, job: Job, pipe: int) -> None:
        if reason := changed_data(job):
            self._fail(job, reason)
            return
        count, taken = self._core_count(job), {core for entry in self._running for core in entry.cores}
        cores = [core for core in self._pins if core not in taken][:count]
        gpu_load = collections.Counter(entry.gpu for entry in self._running)
        room = dict(zip(self._gpus.ids, self._gpus.room, strict=False))
        gpu = min(self._gpus.ids, key=lambda name: gpu_load[name] / room.get(name, 1), default=None)
        update_record(job.folder, cores=count, error=None)
        self.tries[job] += 1
        try:
            with job.log.open("ab") as log, _pinned(cores):
                log.write(os.fsencode(f"$ {shlex.join(job.command)}\n"))
                log.flush()
                start = log.tell()
                # In a session of its own, a job hears of Ctrl-C only once, from the launcher.
                process = subprocess.Popen(
                    job.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env=self._environment(job, count, gpu) | {LAUNCHER_PIPE: str(pipe)},
                    pass_fds=(pipe,),
                    start_new_session=True,
                )
        except OSError as error:
            raise write_failed(job.log, error) from error
        self._running.append(_Running(job, process, cores, gpu, start))

    def _environment(self, job: Job, cores: int, gpu: str | None) -> dict[str, str]:
        environment = {**os.environ, **same_batch_rl(), **self._gpus.variables, FROZEN_CODE: job.code}
        environment |= {RUNS_PER_HOST: str(self._slots.parallel), CORES_PER_RUN: str(cores)}
        if gpu is not None:
            environment.update(CUDA_VISIBLE_DEVICES=gpu, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        if self._gpus.usable:  # With this set, a job refuses to fall back to the CPU.
            environment[RUNS_PER_DEVICE] = str(-(-self._slots.parallel // max(1, len(self._gpus.ids))))
        return environment

    def _ended(self, entry: _Running) -> None:
        job, status = entry.job, entry.process.returncode
        if status == 0:
            return
        if status - 128 in STOP_SIGNALS or -status in STOP_SIGNALS:
            self.stopped.append(job)
            return
        if status != REFUSED and self.tries[job] <= self._max_retries:
            self._waiting.appendleft(job)
            return
        self._fail(job, _reason(entry))

    def _fail(self, job: Job, reason: str) -> None:
        self.failed[job] = reason
        job.mark_failed(reason)


def _reason(entry: _Running) -> str:
    status = entry.process.returncode
    if status < 0:
        hint = " (out of memory?)" if status == -signal.SIGKILL else ""
        return f"killed by signal {-status}, {signal.strsignal(-status)}{hint}"
    try:
        with entry.job.log.open("rb") as log:
            log.seek(max(entry.log_start, log.seek(0, os.SEEK_END) - 4096))
            lines = log.read().decode(errors="replace").strip().splitlines()
    except OSError:
        lines = []
    errors = [line for line in lines if "Error" in line.partition(":")[0]]
    return (errors or lines or [f"exit status {status}"])[-1].removeprefix("Error: ")
