"""Defines the flags that `train` and `train-offline` share, and starts a run from them."""

import argparse

from batch_rl.config.flags import (
    add_data_flags,
    add_init_flag,
    add_output_flags,
    add_run_flags,
    add_wandb_flag,
    config_from_flags,
)
from batch_rl.console.parser import Parser
from batch_rl.program import loading_libraries


def add_training_flags(parser: Parser, *, offline: bool) -> None:
    add_output_flags(parser)
    add_data_flags(parser, required=offline)
    add_run_flags(parser)
    add_init_flag(parser)
    add_wandb_flag(parser)


def train_from_flags(flags: argparse.Namespace, *, offline: bool) -> None:
    with loading_libraries():  # Here, since --help should not wait for JAX.
        from batch_rl.runs.identity import run_folder
        from batch_rl.training.run import run_experiment
        from batch_rl.training.trainer import RunPaths

    config = config_from_flags(flags, offline=offline)
    folder = run_folder(flags.base_dir) if flags.base_dir or not flags.dry_run else None
    paths = RunPaths(folder, flags.replay_dir or (), flags.init_checkpoint_dir, flags.trust)
    run_experiment(config, paths, dry_run=flags.dry_run, wandb=flags.wandb)
