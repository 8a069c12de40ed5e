"""`batch_rl.collect`: logs the play of any Python policy. It never starts JAX, so a GPU stays the policy's own."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batch_rl.dataset.arguments import as_switch, check_at_least, check_positive
from batch_rl.dataset.discovery import PathLike
from batch_rl.dataset.episode import EpisodeLog
from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.lock import RunLock
from batch_rl.dataset.manifest import EnvironmentSpec, Manifest, differences, write_manifest
from batch_rl.dataset.reader import Dataset, open_dataset
from batch_rl.dataset.shard_writer import write_shard
from batch_rl.dataset.writer import require_empty
from batch_rl.envs.atari import atari_environment
from batch_rl.envs.emulator import check_playable
from batch_rl.envs.group import IDLE
from batch_rl.envs.make_env import with_sticky_actions
from batch_rl.envs.pool import Pool
from batch_rl.errors import UserError
from batch_rl.runs.identity import finished_so_far, run_folder
from batch_rl.runs.set_aside import set_aside
from batch_rl.system.machine import library_versions
from batch_rl.system.output import say
from batch_rl.system.progress import ProgressBar
from batch_rl.system.wording import counted
from batch_rl.training._acting import Chance, count_workers, reset_seeds
from batch_rl.training._outside_policy import OutsidePolicy
from batch_rl.training._recorder import Recorder
from batch_rl.training.streams import Stream, random_stream

_MOST_EMULATORS = 1024
_PROTOCOL = "not the 2019 protocol: a Python policy played"


def collect(
    policy: Callable[[np.ndarray], Any],
    dest: PathLike,
    *,
    game: str | EnvironmentSpec,
    steps: int,
    sticky_actions: bool | None = None,
    seed: int = 0,
    num_envs: int = 16,
    shard_steps: int = 250_000,
    max_episode_steps: int | None = None,
    channels_first: bool = False,
    name: str | None = None,
) -> Dataset:
    """Lets a policy play on many emulators, and logs every step as a dataset. Call it again to carry on.

    Example:
        def policy(states):  # (16, 84, 84, 4) uint8
            return my_network(states).argmax(axis=1)

        data = batch_rl.collect(policy, "data/mine/Pong/1", game="Pong", steps=100_000, seed=1)

    Args:
        policy: is given the states of all N emulators, always in the same order, and returns one of:
            the actions, (N,) integers that index the game's minimal action set; the probability of each action,
            (N, A), from which one is drawn; or a pair of the actions and their probabilities, (N,) or (N, A).
            Arrays, lists and PyTorch tensors all work.
        dest: a new folder, or one that an earlier call with the same policy and settings has begun.
        game: an Atari game such as "Pong", or the result of `atari_environment`, or a dataset's `environment`.
        steps: episodes begin until this many steps have been played. Each is then played to its end, since
            cutting them off would drop the long ones. So the dataset has up to N episodes more than this.
        sticky_actions: whether the game sometimes repeats the last action. None leaves it to `game`.
        seed: seeds the sticky actions, and the draws from the policy's probabilities.
        num_envs: the number of emulators, N. They run on all the cores.
        shard_steps: a shard is written whenever the finished episodes hold this many steps.
        max_episode_steps: the time limit. None leaves it to `game`, and is 27,000 for a game's name.
        channels_first: if True, states are (N, 4, 84, 84), as PyTorch wants them, and not (N, 84, 84, 4).
        name: the agent's name in the manifest. By default it is the name of the function or its class.

    Returns:
        The dataset, as `open_dataset` gives it.

    Raises:
        UserError: for a mistake that the caller can mend. An exception from the policy passes through unchanged.
            In both cases, and after Ctrl-C, the episodes that had ended are saved.
    """
    if not callable(policy):
        raise UserError(f"policy must be a function from states to actions, not {repr(policy)[:60]}.")
    check_positive(steps=steps, num_envs=num_envs, shard_steps=shard_steps)
    check_at_least(0, seed=seed)
    if num_envs > _MOST_EMULATORS:
        raise UserError(f"num_envs must be at most {_MOST_EMULATORS:,}, not {num_envs:,}.")
    wanted = Manifest(
        environment=_environment(game, sticky_actions, max_episode_steps),
        agent=str(name or getattr(policy, "__name__", type(policy).__name__)),
        seed=int(seed),
        num_envs=int(num_envs),
    )
    player = OutsidePolicy(
        policy, wanted.environment.num_actions, as_switch("channels_first", channels_first)
    )
    folder = run_folder(dest)
    _begun(folder, wanted)  # Before the lock, so that a refusal writes nothing.
    with RunLock(folder) as lock:
        manifest = _begun(folder, wanted)
        if manifest.shards:
            player.gives_probabilities = "action_probability" not in manifest.missing
            verb = "Carrying on" if manifest.num_steps < steps else "Nothing more is needed"
            say(f"{folder.root} has {manifest.num_steps:,} steps of {manifest.agent} already. {verb}.")
        if manifest.num_steps < steps:
            _Collector(folder, lock, manifest, player).run(steps, shard_steps)
    return open_dataset(folder.root)


def _environment(
    game: str | EnvironmentSpec, sticky_actions: bool | None, limit: int | None
) -> EnvironmentSpec:
    if isinstance(game, str):
        spec = atari_environment(game, sticky_actions=sticky_actions)
    elif isinstance(game, EnvironmentSpec):
        spec = with_sticky_actions(game, sticky_actions)
    else:
        raise UserError(
            f"game must be a name such as 'Pong', or the result of atari_environment, not {repr(game)[:60]}."
        )
    if spec.kind == "custom":
        raise UserError(f"batch_rl cannot play '{spec.game}'. Log your own environment with DatasetWriter.")
    check_playable(spec)
    if limit is None:
        return spec
    check_positive(max_episode_steps=limit)
    return dataclasses.replace(spec, max_episode_steps=int(limit))


def _begun(folder: RunFolder, wanted: Manifest) -> Manifest:
    """Returns the manifest to add shards to, and refuses a folder that was collected with other settings.

    Python policies cannot be compared, so only their names are.
    """
    if not (folder.manifest.exists() or folder.spare_manifest.exists()):
        require_empty(folder)
    found = finished_so_far(folder)
    if folder.config.exists() or (
        found and any(s.platform.get("protocol") != _PROTOCOL for s in found.shards)
    ):
        raise UserError(f"{folder.root} holds another kind of run. Name a new folder.")
    if not found:
        return wanted
    old, new = (
        {"name": m.agent, "seed": m.seed, "num_envs": m.num_envs, **dataclasses.asdict(m.environment)}
        for m in (found, wanted)
    )
    if changed := differences(old, new):
        raise UserError(
            f"{folder.root} was collected with other settings ({'; '.join(changed[:3])}). "
            "Use those settings to carry on, or name a new folder."
        )
    return found


class _Collector:
    def __init__(self, folder: RunFolder, lock: RunLock, manifest: Manifest, player: OutsidePolicy):
        self._folder, self._lock, self._manifest, self._player = folder, lock, manifest, player
        # Re-simulation assumes that the episodes of one emulator number follow each other from a freshly loaded
        # ROM. Each call of `collect` loads new emulators, so it gives them numbers that no earlier call used.
        self._first_emulator = manifest.iterations * manifest.num_envs

    def run(self, steps: int, shard_steps: int) -> None:
        manifest = self._manifest
        spec, size = manifest.environment, manifest.num_envs
        write_manifest(self._folder, manifest, spare=True)
        rng = random_stream(manifest.seed or 0, Stream.ACTING, manifest.iterations)
        with (
            Pool(spec, size, count_workers(None, spec, size, accelerator=False)) as pool,
            ProgressBar() as bar,
        ):
            recorder = Recorder(pool)
            recorder.begin(reset_seeds(rng.random(size)))
            try:
                for played in self._play(pool, recorder, Chance(spec, size, rng), steps):
                    last = ", finishing the last episodes" * (played >= steps)
                    bar.show(min(1.0, played / steps), f"{played:,} steps{last}")
                    if recorder.finished_steps >= shard_steps:
                        self._commit(recorder.take_finished())
            finally:
                self._commit(recorder.take_finished())

    def _play(self, pool: Pool, recorder: Recorder, chance: Chance, steps: int) -> Iterator[int]:
        """Takes a step on every emulator that is still playing, and yields the dataset's steps so far."""
        played, resting = self._manifest.num_steps, set[int]()
        while len(resting) < pool.size:
            move = self._player.move(recorder.stacks.frames, chance.draw())
            for emulator in resting:
                move.actions[emulator] = IDLE
            pool.send(move.actions, move.stuck, move.seeds)
            recorder.write()
            played += pool.size - len(resting)
            begun = recorder.record(move, pool.receive())
            resting.update(episode.emulator for episode in begun if played >= steps)
            yield played

    def _commit(self, episodes: list[EpisodeLog]) -> None:
        if not episodes:
            return
        folder, manifest = self._folder, self._manifest
        self._lock.check()
        for path in filter(lambda path: path.exists(), folder.shard_files(manifest.iterations)):
            say(f"Note: An unfinished file was in the way. It is now {set_aside(folder, path)}")
        for episode in episodes:
            episode.emulator += self._first_emulator
        platform = {**library_versions(), "protocol": _PROTOCOL}
        shard = write_shard(folder, manifest.iterations, manifest.num_rows, episodes, platform)
        missing = () if self._player.gives_probabilities else ("action_probability",)
        self._manifest = dataclasses.replace(manifest.with_shard(shard), missing=missing)
        write_manifest(folder, self._manifest, spare=True)
        size = f"{shard.steps:,} steps, {counted(shard.episodes, 'episode')}"
        say(f"Shard {shard.index}: {size}, mean return {shard.mean_return:,.1f}")
