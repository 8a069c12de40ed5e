"""`batch_rl.collect`: logs the play of any Python policy. It never starts JAX, so a GPU stays the policy's own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from batch_rl.arguments import as_switch, check_at_least, check_positive
from batch_rl.console.output import say
from batch_rl.dataset.reader import Dataset, open_dataset
from batch_rl.dataset.writer import require_empty
from batch_rl.envs.atari import atari_environment
from batch_rl.envs.emulator import check_playable
from batch_rl.envs.make_env import with_sticky_actions
from batch_rl.errors import UserError
from batch_rl.play._collector import Collector
from batch_rl.play._outside_policy import OutsidePolicy
from batch_rl.play.time_outs import remark_on_time_outs
from batch_rl.runs.identity import finished_so_far, run_folder
from batch_rl.runs.placing import check_seed
from batch_rl.storage.discovery import PathLike
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import RunLock
from batch_rl.storage.manifest import EnvironmentSpec, Manifest, differences
from batch_rl.storage.provenance import Original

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
    player = OutsidePolicy(policy, wanted.environment, *switches)
    folder = run_folder(dest)
    # Before the lock, so that a refusal writes nothing.
    if not _begun(folder, wanted, player).shards and seed is None:
        check_seed(folder, 0, [], flag="seed")
    with RunLock(folder) as lock:
        manifest = _begun(folder, wanted, player)
        collector = Collector(folder, lock, manifest, player)
        if manifest.shards:
            player.gives_probabilities = "action_probability" not in manifest.missing
            verb = "Nothing more is needed" if collector.has_all(steps) else "Carrying on"
            say(f"{folder.root} has {manifest.num_steps:,} steps of {manifest.agent} already. {verb}.")
        if not collector.has_all(steps):
            collector.run(steps, shard_steps)
    fix = (
        "" if fire_on_reset else "If its wrappers pressed FIRE for it, collect again with fire_on_reset=True."
    )
    remark_on_time_outs(folder, collector.manifest, fix)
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


def _begun(folder: RunFolder, wanted: Manifest, player: OutsidePolicy) -> Manifest:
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
