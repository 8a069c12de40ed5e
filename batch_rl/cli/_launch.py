"""Trains every game with every seed, in ROOT/GAME/SEED. Launch again to skip finished runs and resume the rest."""

import argparse
import dataclasses
from typing import Any

from batch_rl.config.flags import add_config_flags, add_wandb_flag
from batch_rl.console.output import say
from batch_rl.console.parser import Parser, natural
from batch_rl.console.progress import ProgressBar
from batch_rl.errors import UserError
from batch_rl.jobs.request import Request, parse_seeds
from batch_rl.jobs.slurm.options import SlurmOptions


class _Sweep(argparse.Action):
    """Collects the sweeps. Gin files apply in the order typed, so it notes where a sweep of them stands."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.sweep = [*namespace.sweep, values]
        if values.partition("=")[0].strip() == "gin_files":
            namespace.sweep_after = len(namespace.gin_files)


def add_flags(parser: Parser) -> None:
    parser.option("--root=FOLDER", "the folder that all the runs go in", required=True)
    parser.selection(
        "--games", "such as Breakout,Pong, or all; default: the config's game, or all that the data has"
    )
    parser.selection("--seeds", "a range or a list, such as 0,3,7", default="1-5")
    add_config_flags(parser)
    parser.option(
        "--replay_root=FOLDER",
        "train offline: each job learns from FOLDER/GAME/SEED, or from this one dataset, by name or folder",
    )
    parser.switch("--online", "with --replay_root: train online, and mix that data into each batch")
    parser.option("--init_root=FOLDER", "start each job from the last policy of FOLDER/GAME/SEED")
    parser.selection("--subset", "the part of each dataset to learn from, such as 10%; default: all")
    parser.option(
        "--sweep=NAME=A,B",
        "run each value of a gin name, subset, replay_root or gin_files, in a folder of its own; repeatable",
        action=_Sweep,
        default=[],
    )
    parser.set_defaults(sweep_after=None)
    add_wandb_flag(parser)
    parser.option(
        "--executor", "where the jobs run: local is this machine", choices=("local", "slurm"), default="local"
    )
    parser.count("--max_parallel=N", "the most jobs to run at once; default: as many as fit")
    parser.option("--max_retries=N", "how often a job that crashes is resumed", type=natural, default=2)
    parser.switch("--mps", "let runs that share a GPU compute at the same time, under NVIDIA's MPS")
    parser.switch("--dry_run", "print the jobs and what they need, and start none")
    parser.heading("with --executor=slurm")
    parser.option("--partition", "the Slurm partition; default: the cluster's")
    parser.option("--account", "the account to charge; default: the cluster's")
    parser.option("--time", "the limit after which a job is requeued, such as 12:00:00; default: 24 hours")
    parser.count("--cpus=N", "cores per Slurm job; default: what its runs need")
    parser.option("--gpus=N", "GPUs per Slurm job; default: 0", type=natural)
    parser.option("--mem", "memory per Slurm job, such as 8G; default: what its runs need")
    parser.count("--runs_per_gpu=N", "runs that share a GPU or, with none, a Slurm job; default: 1")
    parser.repeatable(
        "--setup=LINE", "a shell line to run first, such as 'module load cuda'; repeatable", default=None
    )
    parser.repeatable("--sbatch=NAME=VALUE", "any other sbatch option; repeatable", default=None)


def _slurm_options(flags: argparse.Namespace) -> SlurmOptions | None:
    fields = (field.name for field in dataclasses.fields(SlurmOptions))
    given = {name: getattr(flags, name) for name in fields if getattr(flags, name) is not None}
    if flags.executor == "slurm":
        return SlurmOptions(**given)
    if stray := [name for name in given if name != "max_parallel"]:
        raise UserError(f"--{stray[0]} applies only to Slurm. Add --executor=slurm, or drop it.")
    return None


def run(flags: argparse.Namespace) -> int:
    slurm = _slurm_options(flags)
    parse_seeds(flags.seeds)  # Refuses a slip before JAX loads.
    from batch_rl.jobs.launch import Launch  # Loads JAX, which --help should not wait for.

    request = Request(**{field.name: getattr(flags, field.name) for field in dataclasses.fields(Request)})
    with ProgressBar():  # It must be gone before the table of jobs appears.
        launch = Launch(request, slurm)
    say(launch.summary)
    if not flags.dry_run:
        return launch.start()
    launch.dry_run()
    return 0
