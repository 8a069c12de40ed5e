"""Generate the Atari DQN Replay Dataset, read it, and train offline agents on it.

Importing this package loads neither JAX nor gin. Modules whose names start with an underscore are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from batch_rl.dataset._dataset import Dataset, open_dataset
from batch_rl.dataset._manifest import EnvironmentSpec
from batch_rl.dataset._views import Batch, Episode, SequenceBatch
from batch_rl.dataset._writer import DatasetWriter, custom_environment
from batch_rl.errors import UserError

if TYPE_CHECKING:
    from batch_rl.envs._atari import atari_environment
    from batch_rl.envs._make_env import make_env

__all__ = [
    "Batch",
    "Dataset",
    "DatasetWriter",
    "EnvironmentSpec",
    "Episode",
    "SequenceBatch",
    "UserError",
    "atari_environment",
    "custom_environment",
    "make_env",
    "open_dataset",
]

# Reading data should not wait for ALE and OpenCV to load.
_LAZY = {"atari_environment": "batch_rl.envs._atari", "make_env": "batch_rl.envs._make_env"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'batch_rl' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)
