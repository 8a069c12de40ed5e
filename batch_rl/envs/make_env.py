"""`make_env`: evaluate any model under a dataset's exact settings."""

import dataclasses
from typing import Any

from batch_rl.dataset.arguments import as_switch, check_at_least
from batch_rl.dataset.manifest import EnvironmentSpec
from batch_rl.dataset.reader import Dataset
from batch_rl.envs.atari import STICKY_PROBABILITY
from batch_rl.errors import UserError, require


def with_sticky_actions(spec: EnvironmentSpec, sticky_actions: bool | None) -> EnvironmentSpec:
    """`spec` with sticky actions switched on or off; None keeps its own setting."""
    if sticky_actions is None:
        return spec
    sticky_actions = as_switch("sticky_actions", sticky_actions)
    if sticky_actions and spec.kind != "atari":
        raise UserError(f"Only Atari games have sticky actions, and {spec.game} is not one.")
    return dataclasses.replace(spec, sticky_probability=STICKY_PROBABILITY if sticky_actions else 0.0)


def make_env(
    data: Dataset | EnvironmentSpec,
    *,
    sticky_actions: bool | None = None,
    noop_max: int = 0,
    render_mode: str | None = None,
) -> Any:
    """A Gymnasium environment with the game, preprocessing and time limit of `data`.

    Args:
        data: a dataset, or the description of an environment.
        sticky_actions: overrides the dataset's setting.
        noop_max: begin each Atari episode with 0 to this many frames of no action.
        render_mode: "rgb_array" makes `render` return the colour screen.
    """
    if not isinstance(data, Dataset | EnvironmentSpec):
        raise UserError(
            f"make_env takes the result of open_dataset or atari_environment, not {type(data).__name__}."
        )
    check_at_least(0, noop_max=noop_max)
    require("gymnasium", "gym")
    from batch_rl.envs._gym_adapter import DatasetEnv

    spec = data.environment if isinstance(data, Dataset) else data
    return DatasetEnv(with_sticky_actions(spec, sticky_actions), noop_max, render_mode)
