"""Tools over run folders. Most are used through `batch-rl`. Re-simulation is also a Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batch_rl.tools._resimulate import NativeFrame, executed_actions, resimulate

__all__ = ["NativeFrame", "executed_actions", "resimulate"]


def __getattr__(name: str) -> Any:
    """Imports late, so that the tools that need no emulator do not wait for ALE to load."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module("batch_rl.tools._resimulate"), name)
