"""Logs a dataset from a frozen policy into an ordinary run folder. Run the same command again to resume."""

import argparse
import os

from batch_rl.config.flags import add_policy_flags, positive


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_policy_flags(parser)
    parser.add_argument("destination", metavar="DEST", help="the new run folder")
    parser.add_argument(
        "--steps",
        type=positive,
        required=True,
        metavar="N",
        help="log at least this many steps, in whole episodes",
    )
    parser.add_argument(
        "--epsilon", type=float, default=0.01, help="the chance of a random action; default: 0.01"
    )
    parser.add_argument(
        "--shard_steps", type=positive, default=250_000, metavar="N", help="steps per shard; default: 250,000"
    )
    parser.add_argument(
        "--num_envs", type=positive, default=1, metavar="N", help="emulators that play at once; default: 1"
    )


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
