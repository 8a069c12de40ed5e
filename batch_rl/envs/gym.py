"""Gymnasium environments with discrete actions and array observations, behind the emulator interface."""

import sys
from typing import Any

import numpy as np

from batch_rl.errors import UserError, require
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array


def _make(gym_id: str) -> Any:
    gymnasium = require("gymnasium", "gym")
    try:
        return gymnasium.make(gym_id)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Gymnasium cannot make '{gym_id}': {error}") from error


def gym_environment(gym_id: str, stack_size: int, max_episode_steps: int) -> EnvironmentSpec:
    spaces = require("gymnasium", "gym").spaces
    with _make(gym_id) as env:
        actions, observations = env.action_space, env.observation_space
        ale = getattr(env.unwrapped, "ale", None)
        sticky = round(ale.getFloat("repeat_action_probability"), 6) if ale else 0.0
        skip = env.spec.kwargs.get("frameskip", 4) if ale else 1
    if not isinstance(actions, spaces.Discrete) or not isinstance(observations, spaces.Box):
        raise UserError(
            f"{gym_id} has {type(actions).__name__} actions and {type(observations).__name__} observations. "
            "Choose an environment with Discrete actions and Box observations."
        )
    ids = range(int(actions.start), int(actions.start + actions.n))
    return EnvironmentSpec(
        game=gym_id,
        kind="gym",
        observation_shape=tuple(observations.shape),
        observation_dtype="uint8" if observations.dtype == np.uint8 else "float32",
        stack_size=stack_size,
        action_names=tuple(map(str, ids)),
        action_ids=tuple(ids),
        clip_rewards=False,
        max_episode_steps=max_episode_steps,
        sticky_probability=sticky,
        frame_skip=skip if isinstance(skip, int) else 0,  # 0 is unknown: some ids draw it anew at each step.
    )


def gym_modules(spec: EnvironmentSpec) -> list[str]:
    """Returns the modules that playing this environment imports: ["module"] for an id like "module:Name-v0"."""
    return id_modules(spec.game) if spec.kind == "gym" else []


def id_modules(gym_id: str | None) -> list[str]:
    return gym_id.split(":")[:1] if gym_id and ":" in gym_id else []


def is_users_own(spec: EnvironmentSpec) -> bool:
    """Whether playing this environment runs code that is not Gymnasium's or ALE's."""
    registered = getattr(sys.modules.get("gymnasium"), "registry", {}).get(spec.game)
    shipped = registered is None or str(registered.entry_point).startswith(("gymnasium.", "ale_py."))
    return bool(gym_modules(spec)) or not shipped


def atari_note(spec: EnvironmentSpec) -> str | None:
    """Returns a warning if a Gymnasium id is an Atari game, which would be played without the 2019 preprocessing."""
    if spec.kind != "gym" or not (spec.frame_skip != 1 or "ALE/" in spec.game or "NoFrameskip" in spec.game):
        return None
    return (
        f"{spec.game} is played as Gymnasium gives it: raw screens, unclipped rewards, and its own sticky actions "
        "and frame skip. For the 2019 protocol, bind Environment.game_name instead, or pass --game."
    )


class GymEmulator:
    """Plays a Gymnasium environment. An episode's start state is its reset seed, as eight little-endian bytes."""

    def __init__(self, spec: EnvironmentSpec):
        self._env = _make(spec.game)
        self._spec = spec

    def reset(self, seed: int, start: bytes | None = None) -> tuple[Array, bytes]:
        start = start or seed.to_bytes(8, "little")
        observation, _ = self._env.reset(seed=int.from_bytes(start, "little"))
        return np.array(observation, self._spec.observation_dtype), start

    def step(self, action: int, stuck_frames: int) -> tuple[Array, float, bool, bool]:
        observation, reward, over, cut_off, _ = self._env.step(self._spec.action_ids[action])
        return np.array(observation, self._spec.observation_dtype), float(reward), bool(over), bool(cut_off)
