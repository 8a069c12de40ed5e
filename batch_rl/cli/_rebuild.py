"""Restores missing or damaged observation files by playing their episodes again, on all cores."""

import argparse
import collections

from batch_rl.config.flags import add_trust_flag
from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.dataset.reader import open_runs, step_index
from batch_rl.errors import UserError
from batch_rl.playback.cache import cache_root
from batch_rl.playback.compact import steps_not_in_cache
from batch_rl.storage.catalogue import catalogue_name
from batch_rl.storage.discovery import find_runs
from batch_rl.storage.manifest import Run
from batch_rl.tools.rebuild import estimate_of_time, rebuild_runs


def add_flags(parser: Parser) -> None:
    parser.argument(
        "path",
        "PATH",
        "a run, a game's folder, a root of games, or a dataset's name, whose frames go to the cache",
    )
    add_trust_flag(parser)


def run(flags: argparse.Namespace) -> None:
    runs = []
    for found in find_runs(flags.path, with_data=True):  # A copy of a run needs its frames too.
        if catalogue_name(found[0].root):
            _fill_the_cache(found)
        else:
            runs.append(found)
    steps: collections.Counter[str] = collections.Counter()
    for folder, manifest in runs:
        lacking = (
            info for info in manifest.shards if not folder.shard_file("observation", info.index).exists()
        )
        steps[manifest.environment.game] += sum(info.steps for info in lacking)
    if estimate := estimate_of_time(steps):
        say(estimate)
    for folder, shards in rebuild_runs(runs, flags.path, flags.trust):
        outcome = f"rebuilt shards {', '.join(map(str, shards))}" if shards else "nothing to rebuild"
        say(f"{folder.root}: {outcome}. All frames match the manifest.")


def _fill_the_cache(run: Run) -> None:
    """Makes the frames of one of the catalogue's datasets. Its own folder is never written to."""
    if estimate := estimate_of_time({run[1].environment.game: steps_not_in_cache(run)}):
        say(estimate)
    step_index(open_runs([run])).make_frames()
    if steps_not_in_cache(run):
        raise UserError(
            f"The cache {cache_root()} has too little room, or was emptied meanwhile. Make room, and run this again."
        )
    say(f"{run[0].root.name}: all frames match the manifest, and are in {cache_root()}.")
