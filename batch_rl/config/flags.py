"""The training flags, for both `train.py` programs and the commands that take the same ones."""

import argparse
from typing import TYPE_CHECKING, Any

from batch_rl.arguments import as_switch
from batch_rl.console.parser import Parser, boolean, natural
from batch_rl.errors import UserError

if TYPE_CHECKING:
    from batch_rl.config.settings import Config


def add_trust_flag(parser: Parser) -> None:
    parser.switch("--trust", "allow Python code that came with a run to run")


def _storage_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, such as anon=true")
    return name, {"true": True, "false": False}.get(value.lower(), value)


def add_storage_flag(parser: Parser) -> None:
    parser.repeatable(
        "--storage_option=NAME=VALUE",
        "for the store's fsspec library, such as anon=true or endpoint_url=URL; repeatable",
        type=_storage_option,
    )


def add_sticky_flags(parser: Parser) -> None:
    parser.option(
        "--sticky_actions=BOOL",
        "the game repeats its last action with probability 0.25 on each frame",
        nargs="?",
        const=True,
        type=boolean,
    )
    parser.add_argument(
        "--nosticky_actions",
        dest="sticky_actions",
        action="store_const",
        const=False,
        help="the game always takes the chosen action",
    )


def add_config_flags(parser: Parser) -> None:
    """The flags that choose an experiment, but for its game and seed."""
    parser.repeatable(
        "--gin_files=FILE", "a config file, such as configs/dqn.gin; repeatable, and a later file wins"
    )
    parser.repeatable(
        "--gin_bindings=BINDING", "one setting, such as Agent.gamma=0.9; repeatable, and wins over the files"
    )
    parser.option("--agent_name", "for older scripts: the agent's name, which must agree with the config's")
    add_trust_flag(parser)
    add_sticky_flags(parser)


def add_run_flags(parser: Parser) -> None:
    add_config_flags(parser)
    parser.option("--game", "an Atari game, such as Pong; short for Environment.game_name")
    parser.option("--seed", "the seed of all the run's random numbers; short for Runner.seed", type=int)


def add_data_flags(parser: Parser, *, required: bool) -> None:
    parser.repeatable(
        "--replay_dir=FOLDER",
        "the data to learn from: a dataset's name, a run, or a game's folder of runs; repeatable",
        required=required,
        default=None,
    )
    parser.selection(
        "--subset", "the part of that data to use, such as 10%, expert or shards:0-9; default: all"
    )


def add_init_flag(parser: Parser) -> None:
    parser.option("--init_checkpoint_dir=PATH", "start from this run's newest policy, or this policy file")


def _project(text: str) -> bool | str:
    """`--wandb=false` must not log to a project called "false"."""
    try:
        return as_switch("--wandb", text)
    except UserError:
        return text


def add_wandb_flag(parser: Parser) -> None:
    parser.option(
        "--wandb=PROJECT",
        "also log to Weights & Biases; default project: $WANDB_PROJECT, or batch_rl",
        nargs="?",
        const=True,
        default=False,
        type=_project,
    )


def add_policy_flags(parser: Parser) -> None:
    """The flags of the commands that play a saved policy."""
    parser.argument("path", "RUN", "a run folder, online or offline, or a policy file")
    parser.option("--iteration=K", "use the policy of this iteration; default: the newest", type=int)
    parser.option("--seed", "the seed of the games that it plays; default: 0", type=natural)
    add_trust_flag(parser)
    add_sticky_flags(parser)


def add_output_flags(parser: Parser) -> None:
    parser.option("--base_dir=FOLDER", "the run folder; an existing run is resumed")
    parser.switch("--dry_run", "check and print the config, and write nothing")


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
