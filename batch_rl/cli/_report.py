"""Writes one self-contained HTML page about the online and offline runs under the PATHs."""

import argparse

from batch_rl.dataset.discovery import full_path
from batch_rl.errors import UserError
from batch_rl.system.progress import ProgressBar
from batch_rl.tools.report import write_report


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a run, or a folder up to three levels above runs"
    )
    parser.add_argument("--output", default="report.html", metavar="FILE", help="default: report.html")
    parser.add_argument(
        "--csv", nargs="?", const="report.csv", metavar="FILE", help="also write a row per run"
    )


def run(flags: argparse.Namespace) -> None:
    if flags.csv and full_path(flags.csv).is_dir():
        raise UserError(f"--csv names the folder {flags.csv}. Put the paths before it, or write --csv=FILE.")
    with ProgressBar() as bar:
        for path in write_report(flags.paths, flags.output, flags.csv, bar.show):
            print(f"Wrote {path}")
