"""A dataset's environment as a Gymnasium one. Only `make_env` imports this, as it needs Gymnasium."""

from typing import Any

import gymnasium
import numpy as np

from batch_rl.envs.atari import AtariEmulator
from batch_rl.envs.emulator import Emulator, stuck_frames
from batch_rl.errors import UserError
from batch_rl.storage.manifest import EnvironmentSpec
from batch_rl.system.arrays import Array


class DatasetEnv(gymnasium.Env[Array, Any]):
    """The environment that `make_env` returns. Its rewards are unclipped, so they sum to the game's score.

    `layout` says on which axis an observation's frames are stacked: "last", as in `Batch.state`, or "first". With
    "single", an observation is the newest frame alone.
    """

    def __init__(self, spec: EnvironmentSpec, render_mode: str | None, layout: str):
        modes = ["rgb_array"] if spec.kind == "atari" else []
        if render_mode not in (None, *modes):
            raise UserError(f"render_mode must be None, or 'rgb_array' for Atari, not {render_mode!r}.")
        self.metadata = {"render_modes": modes, "render_fps": 60 // (spec.frame_skip or 4)}
        self.render_mode = render_mode
        self._spec, self._layout = spec, layout
        self._emulator = Emulator(spec)
        self._power_on = self._emulator.reset(0)[1] if spec.kind == "atari" else None
        self._state = np.zeros((*spec.observation_shape, spec.stack_size), spec.observation_dtype)
        low, high = (0, 255) if spec.observation_dtype == "uint8" else (-np.inf, np.inf)
        shape = self._observe().shape
        self.observation_space = gymnasium.spaces.Box(low, high, shape, self._state.dtype.type)
        self.action_space = gymnasium.spaces.Discrete(spec.num_actions)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        # Some games remember earlier episodes, and a seeded reset must not.
        start = None if seed is None else self._power_on
        frame, _ = self._emulator.reset(int(self.np_random.integers(2**31)), start)
        self._state = np.zeros_like(self._state)
        return self._push(frame), self._info()

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self._spec.num_actions:
            raise UserError(f"An action must lie in 0-{self._spec.num_actions - 1}, not {action}.")
        stuck = stuck_frames(self._spec, self.np_random.random(1)).item()
        frame, reward, ended, truncated = self._emulator.step(int(action), stuck)
        return self._push(frame), reward, ended and not truncated, truncated, self._info()

    def get_action_meanings(self) -> list[str]:
        """Returns the actions' names, such as "NOOP" and "FIRE", which Atari wrappers look up."""
        return list(self._spec.action_names)

    @property
    def ale(self) -> Any:
        """An Atari game's `ALEInterface`, from which wrappers read its lives and screens."""
        if not isinstance(game := self._emulator.game, AtariEmulator):
            raise AttributeError(f"{self._spec.game} is not one of batch_rl's Atari games, so it has no ale.")
        return game.ale

    def _info(self) -> dict[str, Any]:
        return {"lives": self._emulator.lives()} if self._spec.kind == "atari" else {}

    def render(self) -> Any:
        return self.ale.getScreenRGB() if self.render_mode else None

    def _push(self, frame: Array) -> Array:
        self._state = np.concatenate([self._state[..., 1:], frame[..., None]], axis=-1)
        return self._observe()

    def _observe(self) -> Array:
        if self._layout == "single":
            return self._state[..., -1].copy()
        return np.moveaxis(self._state, -1, 0 if self._layout == "first" else -1).copy()
