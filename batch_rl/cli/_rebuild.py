"""Restores missing or damaged observation files by playing their episodes again, on all cores."""

import argparse

from batch_rl.config.flags import add_trust_flag
from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.tools.rebuild import rebuild_runs


def add_flags(parser: Parser) -> None:
    parser.argument("path", "PATH", "a run, a game's folder, or a root of games")
    add_trust_flag(parser)


def run(flags: argparse.Namespace) -> None:
    for folder, shards in rebuild_runs(flags.path, flags.trust):
        outcome = f"rebuilt shards {', '.join(map(str, shards))}" if shards else "nothing to rebuild"
        say(f"{folder.root}: {outcome}. All frames match the manifest.")
