"""The training flags, for both `train.py` programs and the commands that take the same ones."""

import argparse
import os
from typing import TYPE_CHECKING, Any, NoReturn

from absl.flags import argparse_flags

from batch_rl.arguments import as_switch
from batch_rl.console.address import without_secrets
from batch_rl.console.output import say
from batch_rl.errors import UserError

if TYPE_CHECKING:
    from batch_rl.config.settings import Config


class Parser(argparse_flags.ArgumentParser):
    """Takes absl's own flags too, such as --flagfile and the --alsologtostderr of old scripts."""

    def __init__(self, **options: Any):
        from absl import logging  # noqa: F401  (defines its flags)

        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{without_secrets(message)}. See {self.prog} --help.")


def _rejection(text: str, reason: str) -> argparse.ArgumentTypeError:
    # A flag whose value is optional takes the path that follows it.
    if os.path.exists(text) and not text.isdecimal():
        reason += ". Put the path before the flag"
    return argparse.ArgumentTypeError(f"'{text}' is {reason}")


def boolean(text: str) -> bool:
    try:
        return as_switch("The flag", text)
    except UserError:
        raise _rejection(text, "neither true nor false") from None


def natural(text: str, least: int = 0) -> int:
    """A whole number, also as 1e6 or 1_000_000."""
    try:
        number = float(text)
    except ValueError:
        number = -1
    if not least <= number < 2**53 or number != int(number):
        raise _rejection(text, f"not a whole number of at least {least}")
    return int(number)


def positive(text: str) -> int:
    return natural(text, 1)


class LastOne(argparse._StoreAction):
    """For a flag that users take to be repeatable. The last value wins, and a note says how to have both."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier is not self.default and earlier != values:
            both = f"For both, write --{self.dest}={earlier},{values}."
            if self.dest == "subset":
                both = (
                    f"For the second within the first, write --subset={earlier}+{values}. For a run on each, "
                    f"use batch-rl launch --sweep=subset={earlier},{values}."
                )
            say(f"Note: --{self.dest} is given twice, and only the last, {values}, counts. {both}")
        setattr(namespace, self.dest, values)


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="allow Python code that came with a run to run")


def _storage_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, such as anon=true")
    return name, {"true": True, "false": False}.get(value.lower(), value)


def add_storage_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage_option",
        action="append",
        default=[],
        type=_storage_option,
        metavar="NAME=VALUE",
        help="for the store's fsspec library, such as anon=true or endpoint_url=URL; repeatable",
    )


def add_sticky_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sticky_actions",
        nargs="?",
        const=True,
        type=boolean,
        metavar="BOOL",
        help="the game repeats its last action with probability 0.25 on each frame",
    )
    parser.add_argument(
        "--nosticky_actions",
        dest="sticky_actions",
        action="store_const",
        const=False,
        help="the game always takes the chosen action",
    )


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that choose an experiment, but for its game and seed."""
    parser.add_argument(
        "--gin_files",
        action="append",
        default=[],
        metavar="FILE",
        help="a config file, such as configs/dqn.gin; repeatable, and a later file wins",
    )
    parser.add_argument(
        "--gin_bindings",
        action="append",
        default=[],
        metavar="BINDING",
        help="one setting, such as Agent.gamma=0.9; repeatable, and wins over the files",
    )
    parser.add_argument(
        "--agent_name", help="for older scripts: the agent's name, which must agree with the config's"
    )
    add_trust_flag(parser)
    add_sticky_flags(parser)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--game", help="an Atari game, such as Pong; short for Environment.game_name")
    parser.add_argument(
        "--seed", type=int, help="the seed of all the run's random numbers; short for Runner.seed"
    )


def add_data_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--replay_dir",
        action="append",
        required=required,
        metavar="FOLDER",
        help="the data to learn from: a run, or a game's folder of runs; repeatable",
    )
    parser.add_argument(
        "--subset",
        action=LastOne,
        help="the part of that data to use, such as 10%%, expert or shards:0-9; default: all",
    )


def add_init_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--init_checkpoint_dir",
        metavar="PATH",
        help="start from this run's newest policy, or this policy file",
    )


def _project(text: str) -> bool | str:
    """`--wandb=false` must not log to a project called "false"."""
    try:
        return as_switch("--wandb", text)
    except UserError:
        return text


def add_wandb_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wandb",
        nargs="?",
        const=True,
        default=False,
        type=_project,
        metavar="PROJECT",
        help="also log to Weights & Biases; default project: $WANDB_PROJECT, or batch_rl",
    )


def add_policy_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of the commands that play a saved policy."""
    parser.add_argument("path", metavar="RUN", help="a run folder, online or offline, or a policy file")
    parser.add_argument(
        "--iteration",
        type=int,
        metavar="K",
        help="use the policy of this iteration; default: the newest",
    )
    parser.add_argument("--seed", type=natural, help="the seed of the games that it plays; default: 0")
    add_trust_flag(parser)
    add_sticky_flags(parser)


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base_dir", metavar="FOLDER", help="the run folder; an existing run is resumed")
    parser.add_argument(
        "--dry_run", action="store_true", help="check and print the config, and write nothing"
    )


def config_from_flags(flags: argparse.Namespace, *, offline: bool) -> "Config":
    from batch_rl.config.load import load_config, shorthands  # Imports JAX, which --help should not wait for.

    overrides = shorthands(
        game=flags.game,
        seed=flags.seed,
        sticky_actions=flags.sticky_actions,
        subset=getattr(flags, "subset", None),
    )
    return load_config(
        flags.gin_files,
        flags.gin_bindings,
        offline=offline,
        agent_name=flags.agent_name,
        overrides=overrides,
        trust=flags.trust,
    )
