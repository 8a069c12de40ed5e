"""Shows whether each run under ROOT is finished, running, stalled, failed or not started."""

import argparse
import json

from batch_rl.dataset._discovery import full_path
from batch_rl.errors import UserError
from batch_rl.jobs._status import find_jobs, format_table, read_state


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="a run, or any folder up to three levels above runs")
    parser.add_argument("--json", action="store_true", help="print a list with a record per run")


def run(flags: argparse.Namespace) -> None:
    root = full_path(flags.root)
    folders = find_jobs(root)
    if not folders:
        raise UserError(f"{root} holds no runs." if root.is_dir() else f"{root} is not a folder.")
    runs = [read_state(f, str(f.root.relative_to(root)) if f.root != root else root.name) for f in folders]
    print(json.dumps([run._asdict() for run in runs], indent=1) if flags.json else format_table(runs))
