"""Fetches the frames of planned transitions: a few at a time, on other threads, or all at once."""

import threading
from concurrent.futures import Executor, Future
from typing import Protocol

from batch_rl.sampling.plan import Transitions
from batch_rl.sampling.stores import Fetch

_SHARED_CLAIM = 16  # How many transitions a thread takes on at a time, when several share the work.


class Gathering(Protocol):
    """A batch of transitions that have been chosen, but perhaps not yet read. `Gather` describes the methods."""

    def fill(self, count: int | None = None) -> None: ...
    def start(self, executor: Executor, threads: int) -> None: ...
    def result(self) -> Transitions: ...


class Gather:
    """Completes a plan with its frames: piece by piece with `fill`, on other threads with `start`, or with `result`.

    Without `fetch`, the plan keeps its frame numbers, for a learner that looks the frames up on its device.
    """

    def __init__(self, plan: Transitions, fetch: Fetch | None = None):
        self._out, self._fetch = Transitions(fetch.frames, *plan[1:]) if fetch else plan, fetch
        self._size = self._claim = len(plan.frames)
        self._claimed = 0  # The transitions before this one have been read, or some thread is reading them.
        self._lock = threading.Lock()
        self._helpers: list[Future[None]] = []

    def fill(self, count: int | None = None) -> None:
        """Reads the next `count` transitions, or all that are left."""
        left = self._size if count is None else count
        while self._fetch and left and self._claimed < self._size:
            with self._lock:
                start = self._claimed
                stop = self._claimed = min(self._size, start + min(left, self._claim))
            self._fetch.fill(start, stop)
            left -= stop - start

    def start(self, executor: Executor, threads: int) -> None:
        """Lets `threads` threads of the executor read transitions in the background."""
        if self._fetch:
            self._claim = _SHARED_CLAIM
            self._helpers = [executor.submit(self.fill) for _ in range(threads)]

    def result(self) -> Transitions:
        """Reads whatever is left, waits for any background threads, and returns the transitions."""
        self.fill()
        while self._helpers:
            if not (helper := self._helpers.pop()).cancel():
                helper.result()
        return self._out
