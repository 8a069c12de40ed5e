"""Changes the chance in an environment: its sticky actions and its no-op starts."""

import dataclasses

from batch_rl.arguments import as_switch
from batch_rl.envs.atari import STICKY_PROBABILITY, check_noops
from batch_rl.errors import UserError
from batch_rl.storage.manifest import EnvironmentSpec

_EVALUATION_NOOPS = 30  # Frames, as in the DQN paper.


def with_sticky_actions(spec: EnvironmentSpec, sticky_actions: bool | None) -> EnvironmentSpec:
    """Returns `spec` with sticky actions switched on or off. None keeps the spec's own setting."""
    if sticky_actions is None:
        return spec
    sticky_actions = as_switch("sticky_actions", sticky_actions)
    if spec.kind != "atari":
        if sticky_actions != (spec.sticky_probability > 0):
            raise UserError(
                f"Only Atari games have sticky actions to switch, and {spec.game} is not one of batch_rl's."
            )
        return spec
    chance = (spec.sticky_probability or STICKY_PROBABILITY) if sticky_actions else 0.0
    return dataclasses.replace(spec, sticky_probability=chance)


def with_noops(spec: EnvironmentSpec, noop_max: int | None) -> EnvironmentSpec:
    """Returns `spec` with episodes that begin with up to `noop_max` no-ops. None keeps the spec's own setting."""
    if noop_max is None:
        return spec
    check_noops(noop_max)
    if noop_max and spec.kind != "atari":
        raise UserError(
            f"No-op starts apply only to Atari games, and {spec.game} is not one. Set noop_max to 0."
        )
    return dataclasses.replace(spec, noop_max=int(noop_max))


def evaluation_noops(spec: EnvironmentSpec) -> int:
    """Returns the default of `Runner.eval_noop_max`.

    An Atari game with neither sticky actions nor no-op starts has no chance in it, so a greedy agent would play one
    episode over and over. Such a game gets no-op starts. For any other it is 0, which leaves the game as it is.
    """
    is_fixed = spec.kind == "atari" and not (spec.sticky_probability or spec.noop_max)
    return _EVALUATION_NOOPS if is_fixed else 0
