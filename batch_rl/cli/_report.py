"""Writes one self-contained HTML page about the online and offline runs under the PATHs."""

import argparse
from pathlib import Path

from batch_rl.dataset._discovery import find_runs, full_path
from batch_rl.dataset._files import output_file
from batch_rl.errors import UserError
from batch_rl.experiment._progress import ProgressBar
from batch_rl.tools._report._page import render_page
from batch_rl.tools._report._runs import RunSummary, read_run, to_csv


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
    folders = dict.fromkeys(folder for path in flags.paths for folder in find_runs(path))
    with ProgressBar() as bar:
        runs: list[RunSummary] = []
        for folder in folders:
            bar.show(len(runs) / len(folders) / 2, "reading runs")
            runs.append(read_run(folder))
        _write(full_path(flags.output), render_page(runs, lambda share: bar.show((1 + share) / 2, "drawing")))
    if flags.csv:
        _write(full_path(flags.csv), to_csv(runs))


def _write(path: Path, text: str) -> None:
    with output_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")
    print(f"Wrote {path}")
