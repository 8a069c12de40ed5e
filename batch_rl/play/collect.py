"""`batch_rl.collect`: logs the play of any Python policy. It never starts JAX, so a GPU stays the policy's own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batch_rl.arguments import as_switch, check_at_least, check_positive
from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar, progress
from batch_rl.console.wording import counted
from batch_rl.dataset.reader import Dataset, open_dataset
from batch_rl.dataset.writer import require_empty
from batch_rl.envs.atari import atari_environment
from batch_rl.envs.emulator import can_restore, check_playable
from batch_rl.envs.options import with_sticky_actions
from batch_rl.envs.pool import Pool, count_workers
from batch_rl.errors import UserError
from batch_rl.play._python_player import PythonPlayer
from batch_rl.play.driver import Driver, Quota
from batch_rl.play.randomness import Stream, random_numbers, random_stream, reset_seeds
from batch_rl.play.recorder import Recorder, in_order_of_start
from batch_rl.runs.identity import finished_so_far, run_folder
from batch_rl.runs.placing import check_seed
from batch_rl.runs.saved import Saved, load, save
from batch_rl.storage.appender import Appender
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, differences
from batch_rl.storage.provenance import Original, Platform
from batch_rl.storage.shard import Shard
from batch_rl.system.arrays import Array
from batch_rl.system.machine import library_versions
from batch_rl.system.signals import StopFlag

_MOST_EMULATORS = 1024


def collect(
    policy: Callable[[np.ndarray], Any],
    dest: PathLike,
    *,
    game: str | EnvironmentSpec,
    steps: int,
    sticky_actions: bool | None = None,
    seed: int | None = None,
    num_envs: int = 16,
    shard_steps: int = 250_000,
    max_episode_steps: int | None = None,
    channels_first: bool = False,
    name: str | None = None,
    fire_on_reset: bool = False,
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
        dest: a new folder, or one that an earlier call with the same policy and settings has begun. A policy
            is known by its name, its code, and the numbers and weights that it uses.
        game: an Atari game such as "Pong", or the result of `atari_environment`, or a dataset's `environment`.
        steps: episodes begin until this many steps have been played. Each is then played to its end, since
            cutting them off would drop the long ones. So the dataset has up to N episodes more than this.
        sticky_actions: whether the game sometimes repeats the last action. None leaves it to `game`.
        seed: seeds the sticky actions, and the draws from the policy's probabilities. None is 0, and is refused
            if `dest` names another seed, as data/Pong/3 does.
        num_envs: the number of emulators, N. They run on all the cores.
        shard_steps: the same as `steps`, for each shard. So every shard is a fair sample of the policy's play.
        max_episode_steps: the time limit. None leaves it to `game`, and is 27,000 for a game's name.
        channels_first: if True, states are (N, 4, 84, 84), as PyTorch wants them, and not (N, 84, 84, 4).
        name: the agent's name in the manifest. By default it is the name of the function or its class.
        fire_on_reset: presses FIRE in the policy's place when an episode begins and after a lost life, as the
            wrappers of stable-baselines3 and CleanRL do. These steps are logged like any other, with probability 1.

    Returns:
        The dataset, as `open_dataset` gives it.

    Raises:
        UserError: for a mistake that the caller can mend. An exception from the policy passes through unchanged.
            In both cases, and after Ctrl-C, the episodes that had ended are saved, and the next call finishes the rest.
    """
    if not callable(policy):
        raise UserError(f"policy must be a function from states to actions, not {repr(policy)[:60]}.")
    check_positive(steps=steps, num_envs=num_envs, shard_steps=shard_steps)
    check_at_least(0, seed=0 if seed is None else seed)
    if num_envs > _MOST_EMULATORS:
        raise UserError(f"num_envs must be at most {_MOST_EMULATORS:,}, not {num_envs:,}.")
    wanted = Manifest(
        environment=_environment(game, sticky_actions, max_episode_steps),
        agent=str(name or getattr(policy, "__name__", type(policy).__name__)),
        seed=int(seed or 0),
        num_envs=int(num_envs),
        protocol="not the 2019 protocol: a Python policy played",
    )
    switches = as_switch("channels_first", channels_first), as_switch("fire_on_reset", fire_on_reset)
    player = PythonPlayer(policy, wanted.environment, *switches)
    folder = run_folder(dest)
    # Before the lock, so that a refusal writes nothing.
    if not _begun(folder, wanted, player).shards and seed is None:
        check_seed(folder, 0, [], flag="seed")
    with RunLock(folder) as lock:
        appender = Appender(folder, lock, _begun(folder, wanted, player))
        _Collector(appender, player).run(steps, shard_steps)
    fix = "If its wrappers pressed FIRE for it, collect again with fire_on_reset=True."
    remark_on_time_outs(folder, appender.manifest, "" if fire_on_reset else fix)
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


def _begun(folder: RunFolder, wanted: Manifest, player: PythonPlayer) -> Manifest:
    """Returns the manifest to add shards to, and refuses a folder that was collected with other settings."""
    if not (folder.manifest.exists() or folder.spare_manifest.exists()):
        require_empty(folder)
    found = finished_so_far(folder)
    if folder.config.exists() or (found and (found.python_policy is None or found.parent(Original))):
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
    if changed := player.differences(found.python_policy or {}):
        raise UserError(
            f"{folder.root} was collected with another policy called {found.agent} ({'; '.join(changed[:3])}). "
            "Use that one to carry on, or name a new folder. open_dataset can read several folders as one."
        )
    return found


@dataclasses.dataclass(frozen=True)
class _Unfinished:
    """The record of `.unfinished.npz`, whose arrays are the episodes that an interruption left under way."""

    shards: int  # How many the dataset had then.
    first_emulator: int
    ale_py: str


class _Collector:
    """Adds shards to a dataset.

    An interruption saves the episodes that have ended, which are the short ones. So it also saves how far the others
    have come, and the next call finishes them.
    """

    def __init__(self, appender: Appender, player: PythonPlayer):
        self._appender, self._player, manifest = appender, player, appender.manifest
        self._unfinished: tuple[_Unfinished, Saved] | None = None
        with contextlib.suppress(UserError):
            record, saved = load(appender.folder.unfinished, _Unfinished)
            if record.shards == manifest.iterations:
                self._unfinished = record, saved
        # Re-simulation assumes that the episodes of one emulator number follow each other from a freshly loaded
        # ROM. So new emulators get numbers that no earlier call used.
        self._first_emulator = manifest.iterations * manifest.num_envs

    def _has_all(self, steps: int) -> bool:
        return self._appender.manifest.num_steps >= steps and not self._unfinished

    def run(self, steps: int, shard_steps: int) -> None:
        folder, manifest = self._appender.folder, self._appender.manifest
        if manifest.shards:
            self._player.gives_probabilities = "action_probability" not in manifest.missing
            verb = "Nothing more is needed" if self._has_all(steps) else "Carrying on"
            say(f"{folder.root} has {manifest.num_steps:,} steps of {manifest.agent} already. {verb}.")
        if self._has_all(steps):
            return
        self._appender.commit(manifest)
        rng = random_stream(manifest.seed or 0, Stream.ACTING, manifest.iterations)
        seeds = reset_seeds(rng.random(manifest.num_envs))
        randomness = random_numbers(manifest.environment, manifest.num_envs, rng)
        with self._emulators(seeds) as (driver, recorder), ProgressBar():
            while not self._has_all(steps):
                before = self._appender.manifest.num_steps + recorder.playing_steps
                quota = Quota(manifest.num_envs, min(shard_steps, steps - before))
                try:
                    for more in driver.play(randomness, quota.must_rest):
                        played = before + more
                        last = ", finishing the last episodes" if played >= steps else ""
                        progress(min(1.0, played / steps), f"{played:,} steps{last}")
                finally:
                    if episodes := in_order_of_start(recorder.take_finished()):
                        self._commit(episodes, None if driver.all_rest else recorder.arrays())

    @contextlib.contextmanager
    def _emulators(self, seeds: Array) -> Iterator[tuple[Driver, Recorder]]:
        """Starts the emulators, in the middle of the last call's unfinished episodes if it left any."""
        spec, size = self._appender.manifest.environment, self._appender.manifest.num_envs
        workers = count_workers(None, spec, size, accelerator=False)
        if self._unfinished and can_restore(spec, self._unfinished[0].ale_py):
            record, saved = self._unfinished
            with Pool(spec, size, workers, logs=True) as pool:
                driver = Driver(pool, self._player, recorder := Recorder(spec))
                try:
                    recorder.restore(driver, saved.arrays, StopFlag())
                except UserError:
                    pass  # New emulators begin below, since these may remember the attempt.
                else:
                    self._first_emulator = record.first_emulator
                    yield driver, recorder
                    return
        if self._unfinished:
            say("Note: The last call's unfinished episodes could not be played again, so new ones begin.")
        with Pool(spec, size, workers, logs=True) as pool:
            driver = Driver(pool, self._player, recorder := Recorder(spec))
            driver.reset(seeds)
            yield driver, recorder

    def _commit(self, episodes: list[EpisodeLog], unfinished: dict[str, Array] | None) -> None:
        """Saves a shard. After an interruption, `unfinished` has the arrays that restore the other episodes."""
        folder, versions = self._appender.folder, library_versions()
        for episode in episodes:
            episode.emulator += self._first_emulator
        manifest = self._appender.write(episodes, Platform(versions=versions))
        shard = manifest.shards[-1]
        if unfinished:
            record = _Unfinished(manifest.iterations, self._first_emulator, versions["ale-py"])
            save(folder, folder.unfinished, record, unfinished)
        missing = () if self._player.gives_probabilities else ("action_probability",)
        manifest = dataclasses.replace(manifest, missing=missing, python_policy=self._player.record())
        self._appender.commit(manifest)
        self._unfinished = None
        if not unfinished:
            folder.unfinished.unlink(missing_ok=True)
        size = f"{shard.steps:,} steps, {counted(shard.episodes, 'episode')}"
        say(f"Shard {shard.index}: {size}, mean return {shard.mean_return:,.1f}")
        if unfinished:
            say("These are the short episodes, which ended first. Call collect again to finish the others.")


def remark_on_time_outs(folder: RunFolder, manifest: Manifest, fix: str) -> None:
    """Prints a warning that ends with `fix` if every episode reached the time limit.

    It is only for Atari. Elsewhere, as in CartPole, reaching the limit may be the goal.
    """
    spec = manifest.environment
    with contextlib.suppress(UserError):  # Damage is for `verify` to report.
        shards = (Shard(folder, manifest, info) for info in manifest.shards)
        if spec.kind == "atari" and all(shard.table.truncated.all() for shard in shards):
            say(
                f"Warning: Every episode in {folder.root} ran into the time limit of {spec.max_episode_steps:,} "
                f"steps. The game may be waiting for a move that the policy never makes, such as FIRE. {fix}".rstrip(),
                error=True,
            )
