"""`make_env`: evaluate any model under a dataset's exact settings."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from batch_rl.dataset.arguments import as_switch, check_at_least
from batch_rl.dataset.manifest import EnvironmentSpec, parse_spec
from batch_rl.dataset.reader import Dataset
from batch_rl.envs.atari import STICKY_PROBABILITY, rom_warning
from batch_rl.envs.gym import gym_modules
from batch_rl.errors import UserError, require
from batch_rl.system.trust import Received


def with_sticky_actions(spec: EnvironmentSpec, sticky_actions: bool | None) -> EnvironmentSpec:
    """`spec` with sticky actions switched on or off; None keeps its own setting."""
    if sticky_actions is None:
        return spec
    sticky_actions = as_switch("sticky_actions", sticky_actions)
    if spec.kind != "atari":
        if sticky_actions != (spec.sticky_probability > 0):
            raise UserError(
                f"Only Atari games have sticky actions to switch, and {spec.game} is not one of batch_rl's."
            )
        return spec
    return dataclasses.replace(spec, sticky_probability=STICKY_PROBABILITY if sticky_actions else 0.0)


def make_env(
    data: Dataset | EnvironmentSpec | Mapping[str, Any],
    *,
    sticky_actions: bool | None = None,
    noop_max: int = 0,
    render_mode: str | None = None,
    channels_first: bool = False,
    stack: bool = True,
) -> Any:
    """A Gymnasium environment with the game, preprocessing and time limit of `data`.

    Args:
        data: a dataset, or the description of an environment, also as a manifest's `environment` dict.
        sticky_actions: overrides the dataset's setting.
        noop_max: begin each Atari episode with 0 to this many frames of no action.
        render_mode: "rgb_array" makes `render` return the colour screen.
        channels_first: observations are (stack, 84, 84), as PyTorch and d3rlpy want, and not (84, 84, stack).
        stack: if False, an observation is the newest frame alone, like those of `Episode.observations`.
    """
    if isinstance(data, Mapping) and "action_ids" in data:
        data = parse_spec(data)
    if not isinstance(data, Dataset | EnvironmentSpec):
        raise UserError(
            f"make_env takes the result of open_dataset or atari_environment, not {type(data).__name__}."
        )
    check_at_least(0, noop_max=noop_max)
    require("gymnasium", "gym")
    from batch_rl.envs._gym_adapter import DatasetEnv

    spec = data.environment if isinstance(data, Dataset) else data
    if warning := rom_warning(spec):
        warnings.warn(warning, stacklevel=2)
    layout = "single" if not stack else "first" if channels_first else "last"
    with Received(data.runs if isinstance(data, Dataset) else ()).importing(gym_modules(spec)):
        return DatasetEnv(with_sticky_actions(spec, sticky_actions), noop_max, render_mode, layout)
