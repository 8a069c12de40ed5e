"""Shows whether each run under ROOT is finished, running, stalled, failed or not started."""

import argparse
import json

from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.console.wording import plain
from batch_rl.jobs.status import format_table, read_states


def add_flags(parser: Parser) -> None:
    parser.argument("root", "ROOT", "a run, or any folder up to six levels above runs")
    parser.switch("--json", "print a list with a record per run")


def run(flags: argparse.Namespace) -> int:
    runs = read_states(flags.root)
    records = [{**run._asdict(), "setting": run.setting} for run in runs]
    print(json.dumps(records, indent=1) if flags.json else format_table(runs))
    if unread := [run for run in runs if run.unreadable]:
        say(f"Error: {plain(unread[0].name)}: {plain(unread[0].detail)}", error=True)
    return int(bool(unread))
