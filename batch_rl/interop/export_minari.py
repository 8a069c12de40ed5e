"""Writes a dataset in Minari's HDF5 format, without loss."""

import math
import os
import re
import resource
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from batch_rl.console.progress import progress
from batch_rl.console.wording import format_bytes
from batch_rl.dataset.episode import Episode
from batch_rl.dataset.reader import Dataset, open_runs, step_index
from batch_rl.errors import Crash, UserError, require
from batch_rl.publish.anonymous import without_absolute_paths
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.manifest import Run
from batch_rl.storage.records import to_fields
from batch_rl.storage.staged_folder import staged_folder
from batch_rl.system.workers import Workers

if TYPE_CHECKING:
    from minari.data_collector import EpisodeBuffer

_PROBE_BYTES = 4 * 2**20  # More than HDF5 writes at once.


def export_minari(runs: Sequence[Run], destination: PathLike, subset: str, seed: int) -> str:
    """Exports a subset of the runs as one Minari dataset. Returns a line to print."""
    final = full_path(destination)
    name, data = _dataset_id(final), open_runs(runs).subset(subset, seed)
    with staged_folder(final, [folder.root for folder, _ in runs]) as staging:
        _write_dataset(data, staging, name)
    size = f"{data.num_steps:,} steps with a mean return of {data.returns.mean():,.1f}"
    return f"Wrote {final}: {size}, in {data.num_episodes:,} episodes"


def _dataset_id(destination: Path) -> str:
    """Returns the dataset's Minari id, which is its path inside Minari's store.

    The name must end in a version, since a dataset without one breaks Minari's listing of the whole store.
    """
    if not re.fullmatch(r"[\w-]+-v\d+", destination.name):
        raise UserError(f"Minari needs a folder named like breakout-v0, not {destination.name}.")
    store = full_path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"))
    if destination.is_relative_to(store):
        return destination.relative_to(store).as_posix()
    return destination.name


def _write_dataset(data: Dataset, folder: Path, name: str) -> None:
    minari = require("minari", "minari")
    require("h5py", "minari")
    from gymnasium import spaces
    from gymnasium.envs.registration import EnvSpec
    from minari.dataset.minari_storage import MinariStorage

    _check_room(data, folder)
    spec = data.environment
    agents = dict.fromkeys(without_absolute_paths(run.agent) for _, run in step_index(data).shards.runs)
    low, high = (0, 255) if spec.observation_dtype == "uint8" else (-np.inf, np.inf)
    frames = spaces.Box(low, high, spec.observation_shape, np.dtype(spec.observation_dtype).type)
    kwargs = {"data": to_fields(spec), "stack": False}
    env_spec = EnvSpec(f"batch_rl/{name.rpartition('/')[2]}", "batch_rl:make_env", kwargs=kwargs)
    storage = MinariStorage.new(
        folder / "data",
        observation_space=frames,
        action_space=spaces.Discrete(spec.num_actions),
        env_spec=None if spec.kind == "custom" else env_spec,
        data_format="hdf5",
        jpeg_encoding=False,  # Minari's default would store frames lossily.
    )
    storage.update_metadata(
        {
            "dataset_id": name,
            "minari_version": minari.__version__,
            "algorithm_name": ", ".join(agents),
            "description": f"{spec.game}, exported from batch_rl. Observations are single frames; rewards are raw.",
            "batch_rl_environment": to_fields(spec),
        }
    )
    with Workers(1) as writer:  # HDF5 crashes the process in which a write has failed.
        writer.submit(_silence)
        step_index(data).make_frames()
        for number, episode in enumerate(data.episodes):
            buffer = _buffer(episode)
            try:
                writer.submit(storage.update_episodes, [buffer]).result()
            except Exception as error:
                _raise_disk_error(storage.data_path / "main_data.hdf5")
                died = "its process died. If the system killed it, free some memory and retry"
                reason = died if isinstance(error, Crash) else " ".join(repr(error).split())[:200]
                raise UserError(f"Minari could not write an episode: {reason}.") from error
            progress((number + 1) / data.num_episodes, "exporting")


def _silence() -> None:
    """Keeps this process from leaving a core file, or the pages of errors that HDF5 prints as it fails."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _raise_disk_error(path: Path) -> None:
    """Raises the disk's own OSError, if it has one. HDF5 hides that in a long text, or crashes without a word."""
    with path.open("ab") as file:
        file.write(os.urandom(_PROBE_BYTES))
        file.flush()
        os.fsync(file.fileno())


def _check_room(data: Dataset, folder: Path) -> None:
    """Refuses before the disk is filled, since other programs may need it too."""
    spec = data.environment
    frame_bytes = math.prod(spec.observation_shape) * np.dtype(spec.observation_dtype).itemsize
    needed, free = (data.num_steps + data.num_episodes) * frame_bytes, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"Minari stores frames uncompressed, so this export needs {format_bytes(needed)} of space, and the disk "
            f"has {format_bytes(free)} free. Free some space, or export a --subset."
        )


def _buffer(episode: Episode) -> "EpisodeBuffer":
    from minari.data_collector import EpisodeBuffer

    last = np.arange(len(episode)) == len(episode) - 1
    raw, chances = episode.raw_rewards, episode.action_probabilities
    # Minari's infos begin with the reset's, so entry t + 1 belongs to step t.
    known = {
        "action_probability": None if chances is None else np.pad(chances, (1, 0)),
        "lives": episode.lives,
    }
    infos = {name: values for name, values in known.items() if values is not None} | episode.extras
    return EpisodeBuffer(
        observations=episode.observations,
        actions=episode.actions.astype(np.int64),
        rewards=episode.rewards if raw is None else raw,
        terminations=last & (not episode.truncated),
        truncations=last & episode.truncated,
        infos=infos or None,
    )
