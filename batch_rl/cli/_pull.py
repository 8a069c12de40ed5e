"""Downloads runs of a published dataset, checks them, and rebuilds their frames. Run it again to resume."""

import argparse
import os

from batch_rl.config.flags import add_storage_flag, add_trust_flag
from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.console.wording import counted, format_bytes
from batch_rl.errors import UserError
from batch_rl.jobs.request import parse_games, parse_seeds
from batch_rl.publish.pull import Pull
from batch_rl.publish.stores import open_store
from batch_rl.storage.catalogue import catalogue_names
from batch_rl.storage.discovery import find_runs
from batch_rl.tools.rebuild import estimate_of_time, rebuild_runs


def add_flags(parser: Parser) -> None:
    parser.argument(
        "url",
        "URL",
        "an export: its page on the Hugging Face Hub, https://, s3://, gs://, hf://, or a folder",
    )
    parser.argument("destination", "DEST", "a folder, which may hold earlier pulls")
    parser.selection("--games", "the games to fetch, such as Breakout,Pong", default="all")
    parser.selection("--seeds", "the seeds to fetch, such as 1-3 or 1,5; default: all")
    parser.switch("--no_frames", "only download, and leave the frames to be made on first use")
    parser.switch("--dry_run", "print the sizes, and fetch nothing but the index")
    parser.count("--timeout=SECONDS", "give up on a web server that is silent for this long", default=30)
    add_storage_flag(parser)
    add_trust_flag(parser)


def run(flags: argparse.Namespace) -> None:
    if flags.url in catalogue_names() and not os.path.exists(flags.url):
        raise UserError(
            f"{flags.url} comes with batch_rl, so use its name as it is. For a copy, see `batch-rl export`."
        )
    games = parse_games(flags.games)
    seeds = None if flags.seeds in (None, "all") else parse_seeds(flags.seeds)
    store = open_store(flags.url, dict(flags.storage_option), flags.timeout)
    pull = Pull(store, flags.destination, games, seeds)
    needed, free = pull.disk_bytes(frames=not flags.no_frames), pull.free_bytes()
    size = f"{counted(len(pull.runs), 'run')} of {counted(len({run.game for run in pull.runs}), 'game')}"
    say(
        f"{size}, {sum(run.steps for run in pull.runs):,} steps. To download: {format_bytes(pull.download_bytes)}. "
        f"To add to the disk: {format_bytes(needed)}, of {format_bytes(free)} free."
    )
    if not flags.no_frames and (estimate := estimate_of_time(pull.steps_without_frames())):
        say(estimate)
    if flags.dry_run:
        return
    if needed > free:
        raise UserError(
            f"{pull.root} has too little room. Free some, take fewer --games or --seeds, or pass --no_frames."
        )
    folders = pull.fetch()
    if flags.no_frames:
        say(
            f"{pull.root} has them all, without frames. Those are made on first use, or by `batch-rl rebuild`."
        )
        return
    for folder, _ in rebuild_runs(find_runs(folders, with_data=True), pull.root, flags.trust):
        say(f"{folder.root}: all frames match the manifest.")
