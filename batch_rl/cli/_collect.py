"""Logs a dataset from a frozen policy into an ordinary run folder. Run the same command again to resume."""

import argparse
import os

from batch_rl.config.flags import add_policy_flags
from batch_rl.console.parser import Parser


def add_flags(parser: Parser) -> None:
    add_policy_flags(parser)
    parser.argument("destination", "DEST", "the new run folder")
    parser.count("--steps=N", "log at least this many steps, in whole episodes", required=True)
    parser.option("--epsilon", "the chance of a random action", type=float, default=0.01)
    parser.count("--shard_steps=N", "steps per shard", default=250_000)
    parser.count("--num_envs=N", "emulators that play at once", default=1)


def run(flags: argparse.Namespace) -> None:
    from batch_rl.play.saved_policy import open_policy
    from batch_rl.training.collection import collect

    collect(
        *open_policy(flags.path, flags.iteration, flags.trust),
        flags.destination,
        steps=flags.steps,
        shard_steps=flags.shard_steps,
        epsilon=flags.epsilon,
        sticky_actions=flags.sticky_actions,
        num_envs=flags.num_envs,
        seed=flags.seed,
        follows_run=flags.iteration is None and os.path.isdir(flags.path),
    )
