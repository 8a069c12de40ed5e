"""Gathers batches ahead of the learner. What is gathered never depends on who gathers it, or when."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from batch_rl.agents._compute import Compute
from batch_rl.agents._settings import Agent
from batch_rl.dataset._gather import Gather, Pick
from batch_rl.experiment._machine import usable_cores

_MAX_THREADS = 4  # More only queue for the GIL.


class Prefetcher:
    """Uses threads on the accelerator path. On a CPU the update needs every core, and the caller gathers."""

    def __init__(self, agent: Agent, compute: Compute, busy_cores: int):
        self._agent = agent
        self._threads = min(_MAX_THREADS, max(0, usable_cores() - busy_cores)) if compute.accelerator else 0
        self._executor = ThreadPoolExecutor(self._threads) if self._threads else None

    def gather(self, picks: Sequence[Pick]) -> Gather:
        gather = Gather(picks, self._agent.update_horizon, self._agent.gamma)
        if self._executor:
            gather.start(self._executor, self._threads)
        return gather

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
