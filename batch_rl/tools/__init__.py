"""Tools over run folders. Most are used through `batch-rl`; re-simulation is also a Python API."""

from batch_rl.tools._resimulate import NativeFrame, executed_actions, resimulate

__all__ = ["NativeFrame", "executed_actions", "resimulate"]
