"""Writes docs/flags.md from each command's own --help. A test fails while that page is out of date."""

import argparse
import re
from pathlib import Path

from batch_rl.cli import COMMANDS, load_command
from batch_rl.console.parser import Parser

PAGE = Path(__file__).parents[1] / "docs/flags.md"
INTRODUCTION = """\
<!-- Written by scripts/write_flags.py. To change a line, change the flag's help text and run that script. -->

# Commands and their flags

Each command is typed as `batch-rl COMMAND`, and prints its part of this page with `--help`. A mistake gets a short
error and exit status 1. `batch-rl --version` names the libraries' versions too.

`python -m batch_rl` is the same as `batch-rl`. The two training commands also run under their 2019 names,
`python -m batch_rl.baselines.train` and `python -m batch_rl.fixed_replay.train`.
"""


def row(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    if not action.option_strings:
        name = f"{value} ..." if action.nargs == "+" else value
    else:
        name = action.option_strings[0] + {0: "", "?": f"[={value}]"}.get(action.nargs, f"={value}")
    required = " (required)" * bool(action.required and action.option_strings)
    cells = (f"`{name}`", re.sub(r"(?<!\S)--\w+", r"`\g<0>`", action.help.replace("%%", "%")) + required)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page() -> str:
    lines = [INTRODUCTION, "| Command | Use it to |", "|---|---|"]
    lines += [f"| [`{name}`](#{name}) | {summary} |" for name, summary in COMMANDS.items()]
    for name in COMMANDS:
        command, parser = load_command(name), Parser(add_help=False, inherited_absl_flags=None)
        command.add_flags(parser)
        lines += ["", f"## {name}", "", command.__doc__, "", "| Argument | Meaning |", "|---|---|"]
        lines += map(row, parser._actions)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
