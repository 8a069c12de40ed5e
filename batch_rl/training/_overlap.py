"""Runs the part of the next update that changes no weights, `Learner.prepare`, on a thread while the agent acts.

The weights do not change between two updates, so the result is exactly the same as without the overlap. Acting and
the update each get half of the cores.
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
    """Whether a run can overlap updates with acting.

    That needs steps without an update, at least two cores, and the sparse kernels, whose thread count can be set.
    """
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
        learner.threads = cores - self.acting_threads

    def gather(self, draw: Draw) -> None:
        """Gathers the frames of a draw's batches on both threads, so that `start` has only the network to run."""
        draw.gather.start(self._executor, 1)
        draw.gather.result()

    def start(self, draw: Draw) -> None:
        self._done.value = False
        self._pending = self._executor.submit(self._prepare, draw)

    def take(self) -> Prepared | None:
        """Helps the other thread to finish what `start` began, and returns the result, or None if nothing began."""
        pending, self._pending = self._pending, None
        if not pending:
            return None
        native.load().help_until(self._done)
        return pending.result()

    def close(self) -> None:
        self._executor.shutdown()

    def _prepare(self, draw: Draw) -> Prepared:
        prepared = self._learner.prepare(draw.gather.result(), draw.importance)
        prepared.metrics.block_until_ready()
        self._done.value = True
        return prepared
