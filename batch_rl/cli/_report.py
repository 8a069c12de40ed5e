"""Compares the online and offline runs under the PATHs. Writes an HTML page, and tables and figures for a paper."""

import argparse

from batch_rl.console.output import say
from batch_rl.console.progress import ProgressBar


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a run, or a folder up to six levels above runs"
    )
    parser.add_argument(
        "--normalize",
        metavar="REFERENCE",
        help="the score that counts as 1: human, dqn, behaviour or data; default: data if any run is offline, "
        "else human",
    )
    parser.add_argument(
        "--evaluation",
        default="last",
        metavar="WHICH",
        help="each run's score: last, best, last:N for the mean of the last N, or an iteration; default: last",
    )
    parser.add_argument(
        "--output", default="report.html", metavar="FILE", help="the page; default: report.html"
    )
    parser.add_argument(
        "--summary",
        action="append",
        default=[],
        metavar="FILE",
        help="a .csv with a row per experiment, or a .tex or .md with a row per game; repeatable",
    )
    parser.add_argument(
        "--figures", metavar="FOLDER", help="write each plot as a PDF, with its data as a CSV"
    )
    parser.add_argument(
        "--csv",
        nargs="?",
        const="report.csv",
        metavar="FILE",
        help="write a row per run; default: report.csv",
    )


def run(flags: argparse.Namespace) -> None:
    from batch_rl.report import Outputs, Report  # Loads matplotlib, which --help should not wait for.

    outputs = Outputs(flags.output, flags.csv, flags.summary, flags.figures)
    outputs.check()
    with ProgressBar() as bar:
        report = Report(flags.paths, flags.normalize, flags.evaluation, bar.show)
        say(report.text)
        for path in report.write(outputs):
            say(f"Wrote {path}")
