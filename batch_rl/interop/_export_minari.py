"""Writes a dataset in Minari's HDF5 format, without loss."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from batch_rl.dataset.discovery import full_path
from batch_rl.dataset.manifest import spec_fields
from batch_rl.dataset.reader import Dataset, step_index
from batch_rl.errors import UserError, require


def dataset_id(destination: Path) -> str:
    """Returns the dataset's Minari id, which is its path inside Minari's store.

    The name must end in a version, since a dataset without one breaks Minari's listing of the whole store.
    """
    if not re.fullmatch(r"[\w-]+-v\d+", destination.name):
        raise UserError(f"Minari needs a folder named like breakout-v0, not {destination.name}.")
    store = full_path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"))
    return (
        destination.relative_to(store).as_posix() if destination.is_relative_to(store) else destination.name
    )


def export_minari(data: Dataset, folder: Path, name: str, on_progress: Callable[[float], None]) -> None:
    minari = require("minari", "minari")
    require("h5py", "minari")
    from gymnasium import spaces
    from gymnasium.envs.registration import EnvSpec
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    spec = data.environment
    low, high = (0, 255) if spec.observation_dtype == "uint8" else (-np.inf, np.inf)
    kwargs = {"data": spec_fields(spec), "stack": False}
    env_spec = EnvSpec(f"batch_rl/{name.rpartition('/')[2]}", "batch_rl:make_env", kwargs=kwargs)
    storage = MinariStorage.new(
        folder / "data",
        observation_space=spaces.Box(
            low, high, spec.observation_shape, np.dtype(spec.observation_dtype).type
        ),
        action_space=spaces.Discrete(spec.num_actions),
        env_spec=None if spec.kind == "custom" else env_spec,
        data_format="hdf5",
        jpeg_encoding=False,  # Minari's default would store frames lossily.
    )
    storage.update_metadata(
        {
            "dataset_id": name,
            "minari_version": minari.__version__,
            "algorithm_name": step_index(data).runs[0][1].agent,
            "description": f"{spec.game}, exported from batch_rl. Observations are single frames; rewards are raw.",
            "batch_rl_environment": spec_fields(spec),
        }
    )
    for number, episode in enumerate(data.episodes):
        last = np.arange(len(episode)) == len(episode) - 1
        raw, chances = episode.raw_rewards, episode.action_probabilities
        # Minari's infos begin with the reset's, so entry t + 1 belongs to step t.
        known = {
            "action_probability": chances if chances is None else np.pad(chances, (1, 0)),
            "lives": episode.lives,
        }
        infos = {name: values for name, values in known.items() if values is not None} | episode.extras
        buffer = EpisodeBuffer(
            observations=episode.observations,
            actions=episode.actions.astype(np.int64),
            rewards=episode.rewards if raw is None else raw,
            terminations=last & (not episode.truncated),
            truncations=last & episode.truncated,
            infos=infos or None,
        )
        storage.update_episodes([buffer])
        on_progress((number + 1) / data.num_episodes)
