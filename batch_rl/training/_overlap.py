"""Overlap: the next update's gradient is worked out on another thread while the agent acts.

The weights stand still between two updates, so this gives exactly the result that waiting would give. Each side
gets half of the cores.
"""

import ctypes
from concurrent.futures import Future, ThreadPoolExecutor

from batch_rl.agents.compute import Compute
from batch_rl.agents.learner import Learner
from batch_rl.agents.settings import Agent
from batch_rl.agents.update import Prepared
from batch_rl.kernels import native
from batch_rl.replay.source import Draw
from batch_rl.system.machine import usable_cores


def can_overlap(agent: Agent, num_envs: int, compute: Compute) -> bool:
    """It takes ticks without an update, two cores, and our kernels, which can be told how many cores to use."""
    has_gaps = num_envs < agent.update_period and not agent.uses_rollouts
    return has_gaps and usable_cores() > 1 and compute.path == "sparse"


class Overlap:
    def __init__(self, learner: Learner):
        self._learner = learner
        self._executor = ThreadPoolExecutor(1)
        self._pending: Future[Prepared] | None = None
        self._done = ctypes.c_bool()
        cores = usable_cores()
        self.acting_threads = cores // 2
        self._threads = cores - self.acting_threads

    def gather(self, draw: Draw) -> None:
        """Gathers a draw's frames now, on both threads, so that `start` has only the network left to run."""
        draw.gather.start(self._executor, 1)
        draw.gather.result()

    def start(self, draw: Draw) -> None:
        self._done.value = False
        self._pending = self._executor.submit(self._prepare, draw)

    def take(self) -> Prepared | None:
        """Helps to finish the update that was started. Returns None if none was."""
        pending, self._pending = self._pending, None
        if not pending:
            return None
        native.load().help_until(self._done)
        return pending.result()

    def close(self) -> None:
        self._executor.shutdown()

    def _prepare(self, draw: Draw) -> Prepared:
        prepared = self._learner.prepare(draw.gather.result(), draw.importance, self._threads)
        prepared.metrics.block_until_ready()
        self._done.value = True
        return prepared
