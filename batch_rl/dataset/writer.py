"""The public writer, for logging episodes of one's own."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from batch_rl.arguments import check_positive
from batch_rl.errors import UserError
from batch_rl.storage.appender import Appender
from batch_rl.storage.discovery import PathLike, full_path
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, parse_spec
from batch_rl.storage.records import to_fields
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
    """Describes an environment that batch_rl does not know, for `DatasetWriter`.

    Its data can be read and trained on, but batch_rl cannot play the environment to evaluate an agent.

    Example:
        spec = batch_rl.custom_environment("Maze", observation_shape=(5, 5), num_actions=4)

    Args:
        name: the environment's name, which is stored as its `game`.
        observation_shape: the shape of one observation, before stacking.
        num_actions: the number of discrete actions, which are numbered from 0.
        observation_dtype: the type of an observation's values, which must be integers or floats.
        stack_size: the number of consecutive observations in a state.
        clip_rewards: clip the rewards that agents learn from to [-1, 1]. The unclipped ones are stored too.
    """
    check_positive(num_actions=num_actions, stack_size=stack_size)
    if np.dtype(observation_dtype).kind not in "iuf" or not all(size > 0 for size in observation_shape):
        raise UserError("Observations must be non-empty arrays of integers or floats.")
    return EnvironmentSpec(
        game=str(name),
        kind="custom",
        observation_shape=tuple(map(int, observation_shape)),
        observation_dtype=np.dtype(observation_dtype).name,
        stack_size=int(stack_size),
        action_names=tuple(map(str, range(num_actions))),
        action_ids=tuple(range(num_actions)),
        clip_rewards=bool(clip_rewards),
    )


class DatasetWriter:
    """Writes whole episodes into a new run folder. Use it in a `with` block, or call `close`.

    Example:
        spec = batch_rl.custom_environment("Maze", observation_shape=(5, 5), num_actions=4)
        with batch_rl.DatasetWriter("my_data/Maze/1", spec, agent="scripted") as writer:
            writer.add_episode(np.zeros((4, 5, 5), np.uint8), actions=[0, 1, 2], rewards=[0, 0, 1])

    Args:
        path: a folder that is new or empty.
        environment: from `custom_environment`, `atari_environment` or another dataset's `environment`.
        agent: a name for the behaviour policy.
        shard_steps: the added episodes are written out as one shard (a set of files) once they have this many steps.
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
        try:  # Or it would write a manifest that cannot be read.
            self._spec = parse_spec(to_fields(environment))
        except (ValueError, AttributeError) as error:
            raise UserError(
                f"This environment cannot be stored: {error}. Describe it with custom_environment or atari_environment."
            ) from error
        folder = RunFolder(full_path(path))
        require_empty(folder)
        self._lock: RunLock | None = RunLock(folder).__enter__()
        self._appender = Appender(folder, self._lock, Manifest(environment=self._spec, agent=str(agent)))
        self._shard_steps = shard_steps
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
        """Adds one whole episode of T steps.

        Example:
            writer.add_episode(np.zeros((3, 5, 5), np.uint8), actions=[0, 1], rewards=[0, 1], truncated=True)

        Args:
            observations: (T + 1, *observation_shape) unstacked frames, ending with the one after the last action.
            actions: (T,) integers from 0 to `num_actions - 1`.
            rewards: (T,) unclipped rewards.
            truncated: True if a time limit ended the episode, and False if the game was over.
            action_probabilities: (T,) the behaviour policy's probability of each chosen action. Give them for every
                episode or for none.
        """
        if self._lock is None:
            raise UserError("This DatasetWriter is closed.")
        frames, chosen, raw = np.asarray(observations), np.asarray(actions), np.asarray(rewards, np.float64)
        known = action_probabilities is not None
        chances = np.asarray(action_probabilities if known else np.full(chosen.shape, np.nan), np.float64)
        _check_episode(self._spec, frames, chosen, raw, chances)
        missing = ("stuck_frames", "start_state", *(() if known else ("action_probability",)))
        if not (manifest := self._appender.manifest).missing:  # The first episode decides.
            self._appender.manifest = dataclasses.replace(manifest, missing=missing)
        elif missing != manifest.missing:
            raise UserError("Give action_probabilities for every episode or for none.")
        frames = frames.astype(self._spec.observation_dtype, copy=False)
        log = EpisodeLog(self._spec, frames[0])
        for t, (action, reward) in enumerate(zip(chosen.tolist(), raw.tolist(), strict=True)):
            last = t == len(chosen) - 1
            cut_off = last and truncated
            log.add_step(action, reward, frames[t + 1], ended=last, truncated=cut_off, probability=chances[t])
        self._episodes.append(log)
        self._steps += log.length
        if self._steps >= self._shard_steps:
            self.flush()

    def flush(self) -> None:
        """Writes the episodes added so far as a shard, which readers then see."""
        if self._episodes and self._lock:
            self._appender.commit(self._appender.write(self._episodes))
            self._episodes, self._steps = [], 0

    def close(self) -> None:
        """Writes any remaining episodes, and releases the folder's lock."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.flush()  # After an error too: the episodes that were accepted are whole.
        except BaseException as failure:
            error = failure  # Or the run's status would say that it has finished.
            raise
        finally:
            lock, self._lock = self._lock, None
            if lock:
                lock.__exit__(kind, error, trace)


def require_empty(folder: RunFolder) -> None:
    """Raises UserError unless the folder is new or empty. What a stopped command left hidden does not count."""
    root = folder.root
    there = next(path for path in (root, *root.parents) if path.exists())
    leftovers = {folder.lock, folder.staging, folder.downloads}
    if not there.is_dir() or (there == root and set(root.iterdir()) - leftovers):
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
    are_floats = frames.dtype.kind == np.dtype(spec.observation_dtype).kind == "f"
    if not (are_floats or np.can_cast(frames.dtype, spec.observation_dtype, "safe")):
        raise UserError(f"observations must be {spec.observation_dtype}, not {frames.dtype}.")
    if rewards.shape != actions.shape or not np.isfinite(rewards).all():
        raise UserError(f"rewards must be {len(actions)} finite numbers, one per action.")
    if chances.shape != actions.shape or (chances < 0).any() or (chances > 1).any():
        raise UserError(f"action_probabilities must be {len(actions)} numbers in [0, 1], one per action.")
