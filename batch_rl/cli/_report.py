"""Compares the online and offline runs under the PATHs. Writes an HTML page, and tables and figures for a paper."""

import argparse

from batch_rl.console.output import say
from batch_rl.console.parser import Parser


def add_flags(parser: Parser) -> None:
    parser.argument("paths", "PATH", "a run, or a folder up to six levels above runs", nargs="+")
    parser.option(
        "--normalize=REFERENCE",
        "the score that counts as 1: human, dqn, behaviour or data; default: data if any run is offline, else human",
    )
    parser.option(
        "--evaluation=WHICH",
        "each run's score: last, best, last:N for the mean of the last N, or an iteration",
        default="last",
    )
    parser.option("--output=FILE", "the page", default="report.html")
    parser.repeatable(
        "--summary=FILE", "a .csv with a row per experiment, or a .tex or .md with a row per game; repeatable"
    )
    parser.option("--figures=FOLDER", "write each plot as a PDF, with its data as a CSV")
    parser.option("--csv=FILE", "write a row per run; default: report.csv", nargs="?", const="report.csv")


def run(flags: argparse.Namespace) -> None:
    from batch_rl.report import Outputs, Report  # Loads matplotlib, which --help should not wait for.

    outputs = Outputs(flags.output, flags.csv, flags.summary, flags.figures)
    outputs.check()
    report = Report(flags.paths, flags.normalize, flags.evaluation)
    say(report.text)
    for path in report.write(outputs):
        say(f"Wrote {path}")
