"""Says so if a fixed policy's dataset has no episode that the game itself ended."""

import contextlib

from batch_rl.console.output import say
from batch_rl.errors import UserError
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest
from batch_rl.storage.shard import Shard


def remark_on_time_outs(folder: RunFolder, manifest: Manifest, fix: str) -> None:
    """Prints a warning that ends with `fix` if every episode reached the time limit.

    It is only for Atari. Elsewhere, as in CartPole, reaching the limit may be the goal.
    """
    spec = manifest.environment
    with contextlib.suppress(UserError):  # Damage is for `verify` to report.
        if spec.kind == "atari" and all(
            Shard(folder, manifest, s).table.truncated.all() for s in manifest.shards
        ):
            say(
                f"Warning: Every episode in {folder.root} ran into the time limit of {spec.max_episode_steps:,} "
                f"steps. The game may be waiting for a move that the policy never makes, such as FIRE. {fix}".rstrip(),
                error=True,
            )
