"""`make_env`: evaluate any model under a dataset's exact settings."""

import warnings
from collections.abc import Mapping
from typing import Any

from batch_rl.arguments import as_switch
from batch_rl.dataset.reader import Dataset
from batch_rl.envs.atari import rom_warning, with_all_actions
from batch_rl.envs.gym import gym_modules
from batch_rl.envs.options import with_noops, with_sticky_actions
from batch_rl.errors import UserError, require
from batch_rl.storage.manifest import EnvironmentSpec, parse_spec
from batch_rl.usercode.trust import ImportGuard


def make_env(
    data: Dataset | EnvironmentSpec | Mapping[str, Any],
    *,
    sticky_actions: bool | None = None,
    noop_max: int | None = None,
    render_mode: str | None = None,
    channels_first: bool = False,
    stack: bool = True,
    full_action_space: bool = False,
) -> Any:
    """Returns a Gymnasium environment with the game, preprocessing and time limit of `data`.

    Observations look like one entry of `Batch.state`, which for Atari is (84, 84, 4) uint8. Rewards are unclipped,
    and for Atari `info` has the "lives". It needs the `gym` extra.

    Example:
        env = batch_rl.make_env(batch_rl.open_dataset("data/Pong"))
        state, info = env.reset(seed=0)
        state, reward, terminated, truncated, info = env.step(1)

    Args:
        data: a `Dataset`, an `EnvironmentSpec`, or the `environment` dict of a run's manifest.json.
        sticky_actions: switch sticky actions on or off. None keeps the dataset's setting.
        noop_max: begin each Atari episode with 0 to this many frames of no action. None keeps the dataset's setting.
        render_mode: "rgb_array" makes `render` return an Atari game's colour screen.
        channels_first: observations are (stack, 84, 84), as PyTorch and d3rlpy want, and not (84, 84, stack).
        stack: if False, an observation is the newest frame alone, like those of `Episode.observations`.
        full_action_space: `step` takes ALE's 18 action ids, as in the batches of `open_games`, whatever set of
            actions the data was logged with.
    """
    if isinstance(data, Mapping) and "action_ids" in data:
        data = parse_spec(data)
    if not isinstance(data, Dataset | EnvironmentSpec):
        raise UserError(
            f"make_env takes the result of open_dataset or atari_environment, not {type(data).__name__}."
        )
    require("gymnasium", "gym")
    from batch_rl.play._gym_adapter import DatasetEnv

    spec = with_noops(data.environment if isinstance(data, Dataset) else data, noop_max)
    if as_switch("full_action_space", full_action_space):
        if spec.kind != "atari":
            raise UserError(f"full_action_space applies only to Atari games, and {spec.game} is not one.")
        spec = with_all_actions(spec)
    if warning := rom_warning(spec):
        warnings.warn(warning, stacklevel=2)
    stack, channels_first = as_switch("stack", stack), as_switch("channels_first", channels_first)
    layout = "single" if not stack else "first" if channels_first else "last"
    with ImportGuard(data.runs if isinstance(data, Dataset) else ()).importing(gym_modules(spec)):
        return DatasetEnv(with_sticky_actions(spec, sticky_actions), render_mode, layout)
