"""Turns one run of the 2019 DQN Replay Dataset, or some of its shards, into a run folder."""

import argparse

from batch_rl.config.flags import add_sticky_flags
from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.console.wording import on_or_off
from batch_rl.envs.atari import rom_warning
from batch_rl.interop.import_2019 import import_run
from batch_rl.storage.discovery import full_path


def add_flags(parser: Parser) -> None:
    parser.argument("source", "SRC", "a folder with replay_logs, or in d4rl-atari's or SGI's layout")
    parser.argument("destination", "DEST", "a new folder")
    parser.option("--game", "the data's game; default: the one that its path names")
    add_sticky_flags(parser)


def run(flags: argparse.Namespace) -> None:
    report = import_run(flags.source, flags.destination, flags.game, flags.sticky_actions)
    manifest = report.manifest
    spec = manifest.environment
    say(
        f"Wrote {full_path(flags.destination)}: {spec.game}, sticky actions {on_or_off(spec.sticky_probability)}, "
        f"{manifest.num_steps:,} steps in {sum(shard.episodes for shard in manifest.shards):,} episodes"
    )
    facts = {
        "Source": report.source,
        "Shards": ", ".join(str(shard.index) for shard in manifest.shards),
        "Gaps before shards": ", ".join(map(str, report.gaps)) or "none",
        "Episodes joined across shards": f"{report.joined_episodes:,}",
        "Misplaced rows put back": f"{report.mended_rows:,}",
        "Stale, repeated or unwritten rows dropped": f"{report.stale_rows:,}",
        "Padding rows, not counted as steps": f"{report.padding_rows:,}",
        "Rows of incomplete episodes dropped": f"{report.partial_rows:,}",
        "Marked as lacking": ", ".join(manifest.missing),
    }
    say("\n".join(f"  {name}: {value}" for name, value in facts.items()))
    if warning := rom_warning(spec):
        say(f"Warning: {warning}")
