"""The public writer, for logging episodes of one's own."""

from collections.abc import Sequence
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from batch_rl.dataset.arguments import check_positive
from batch_rl.dataset.discovery import PathLike, full_path
from batch_rl.dataset.episode import EpisodeLog
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.lock import RunLock
from batch_rl.dataset.manifest import EnvironmentSpec, Manifest, write_manifest
from batch_rl.dataset.shard_writer import write_shard
from batch_rl.errors import UserError
from batch_rl.system.arrays import Array


def custom_environment(
    name: str,
    observation_shape: Sequence[int],
    num_actions: int,
    *,
    observation_dtype: DTypeLike = np.uint8,
    stack_size: int = 1,
    clip_rewards: bool = False,
) -> EnvironmentSpec:
    """Describes an environment that batch_rl does not know, for `DatasetWriter`."""
    check_positive(num_actions=num_actions, stack_size=stack_size)
    if np.dtype(observation_dtype).kind not in "iuf" or not all(size > 0 for size in observation_shape):
        raise UserError("Observations must be non-empty arrays of integers or floats.")
    return EnvironmentSpec(
        game=name,
        kind="custom",
        observation_shape=tuple(map(int, observation_shape)),
        observation_dtype=np.dtype(observation_dtype).name,
        stack_size=int(stack_size),
        action_names=tuple(map(str, range(num_actions))),
        action_ids=tuple(range(num_actions)),
        clip_rewards=clip_rewards,
    )


class DatasetWriter:
    """Writes whole episodes into a new run folder. Use it in a `with` block, or call `close`.

    Args:
        path: a folder that is new or empty.
        environment: from `custom_environment`, `atari_environment` or another dataset's `environment`.
        agent: a name for the behaviour policy.
        shard_steps: a shard is written once its episodes hold this many steps.
    """

    def __init__(
        self,
        path: PathLike,
        environment: EnvironmentSpec,
        *,
        agent: str = "custom",
        shard_steps: int = 250_000,
    ):
        check_positive(shard_steps=shard_steps)
        self._folder = RunFolder(full_path(path))
        require_empty(self._folder)
        self._lock: RunLock | None = RunLock(self._folder).__enter__()
        self._spec = environment
        self._agent = agent
        self._shard_steps = shard_steps
        self._manifest: Manifest | None = None  # The first episode decides which fields are missing.
        self._episodes: list[EpisodeLog] = []
        self._steps = 0

    def add_episode(
        self,
        observations: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        *,
        truncated: bool = False,
        action_probabilities: ArrayLike | None = None,
    ) -> None:
        """Adds T + 1 single frames, T action indices and T raw rewards."""
        if self._lock is None:
            raise UserError("This DatasetWriter is closed.")
        frames, chosen, raw = np.asarray(observations), np.asarray(actions), np.asarray(rewards, np.float64)
        known = action_probabilities is not None
        chances = np.asarray(action_probabilities if known else np.full(chosen.shape, np.nan), np.float64)
        _check_episode(self._spec, frames, chosen, raw, chances)
        missing = ("stuck_frames", "start_state", *(() if known else ("action_probability",)))
        self._manifest = self._manifest or Manifest(
            environment=self._spec, agent=self._agent, missing=missing
        )
        if missing != self._manifest.missing:
            raise UserError("Give action_probabilities for every episode or for none.")
        frames = frames.astype(self._spec.observation_dtype, copy=False)
        log = EpisodeLog(self._spec, frames[0])
        for t, (action, reward) in enumerate(zip(chosen.tolist(), raw.tolist(), strict=True)):
            last = t == len(chosen) - 1
            log.add_step(
                action,
                reward,
                frames[t + 1],
                ended=last,
                truncated=last and truncated,
                probability=chances[t],
            )
        self._episodes.append(log)
        self._steps += log.length
        if self._steps >= self._shard_steps:
            self.flush()

    def flush(self) -> None:
        """Writes the episodes added so far as a shard, which readers then see."""
        if self._episodes and self._manifest and self._lock:
            self._lock.check()
            index, first_row = self._manifest.iterations, self._manifest.num_rows
            manifest = self._manifest.with_shard(
                write_shard(self._folder, index, first_row, self._episodes, {})
            )
            write_manifest(self._folder, manifest, spare=True)
            self._manifest, self._episodes, self._steps = manifest, [], 0

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self.flush()  # After an error too: the episodes that were accepted are whole.
        finally:
            lock, self._lock = self._lock, None
            if lock:
                lock.__exit__(kind, error, trace)


def require_empty(folder: RunFolder) -> None:
    """Refuses a destination that holds anything but the leavings of a writer that wrote nothing."""
    root = folder.root
    there = next(path for path in (root, *root.parents) if path.exists())
    if not there.is_dir() or (there == root and set(root.iterdir()) - {folder.lock, folder.staging}):
        raise UserError(f"{there} exists and is not an empty folder. Name a new one.")


def _check_episode(
    spec: EnvironmentSpec, frames: Array, actions: Array, rewards: Array, chances: Array
) -> None:
    if actions.ndim != 1 or not len(actions) or actions.dtype.kind not in "iu":
        raise UserError("actions must be a list of at least one integer.")
    if actions.min() < 0 or actions.max() >= spec.num_actions:
        raise UserError(f"actions must lie in 0-{spec.num_actions - 1}.")
    if frames.shape != (shape := (len(actions) + 1, *spec.observation_shape)):
        raise UserError(f"observations must have shape {shape}, with the final frame, not {frames.shape}.")
    if not np.can_cast(frames.dtype, spec.observation_dtype, "safe") and not (
        frames.dtype.kind == np.dtype(spec.observation_dtype).kind == "f"
    ):
        raise UserError(f"observations must be {spec.observation_dtype}, not {frames.dtype}.")
    if rewards.shape != actions.shape or not np.isfinite(rewards).all():
        raise UserError(f"rewards must be {len(actions)} finite numbers, one per action.")
    if chances.shape != actions.shape or (chances < 0).any() or (chances > 1).any():
        raise UserError(f"action_probabilities must be {len(actions)} numbers in [0, 1], one per action.")
