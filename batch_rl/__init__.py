"""Generate the Atari DQN Replay Dataset, read it, and train offline agents on it.

Importing this package loads neither JAX nor gin. docs/architecture.md lists what is public.
"""

import batch_rl._safe_path  # noqa: F401  (before anything else is imported)

# isort: split
import importlib
from typing import TYPE_CHECKING, Any

from batch_rl.dataset.batches import Batch, GameBatch, GameSequenceBatch, SequenceBatch
from batch_rl.dataset.episode import Episode
from batch_rl.dataset.games import Games, open_games
from batch_rl.dataset.reader import Dataset, load, open_dataset
from batch_rl.dataset.writer import DatasetWriter, custom_environment
from batch_rl.errors import UserError
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.training.api import train, train_offline

if TYPE_CHECKING:
    from batch_rl.envs.atari import atari_environment
    from batch_rl.play.collect import collect
    from batch_rl.play.make_env import make_env

__all__ = [
    "Batch",
    "Dataset",
    "DatasetWriter",
    "EnvironmentSpec",
    "Episode",
    "GameBatch",
    "GameSequenceBatch",
    "Games",
    "SequenceBatch",
    "UserError",
    "atari_environment",
    "collect",
    "custom_environment",
    "load",
    "make_env",
    "open_dataset",
    "open_games",
    "train",
    "train_offline",
]

# Reading data should not wait for ALE or JAX to load.
_LAZY = {
    "atari_environment": "batch_rl.envs.atari",
    "collect": "batch_rl.play.collect",
    "make_env": "batch_rl.play.make_env",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'batch_rl' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)
