"""Writes tables as CSV, Markdown and TeX. In each, a user's names stay text."""

import csv
import io
import re
from collections.abc import Sequence

from batch_rl.console.wording import plain
from batch_rl.report._lettering import TEX_MACRO, tex_text
from batch_rl.report._tables import Cell, GameTable, Table


def to_csv(table: Table) -> str:
    def as_text(value: str) -> str:
        # A spreadsheet would run a name that starts like a formula, also after blanks or an unquoted separator.
        text = re.sub(r"(?<=;)(?=\s*[=+@-])", "'", plain(value))
        return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    rows = ([as_text(value) if isinstance(value, str) else value for value in row] for row in table.rows)
    csv.writer(text, lineterminator="\n").writerows([table.header, *rows])
    return text.getvalue()


def to_markdown(table: GameTable, notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", text)

    def line(cells: Sequence[Cell]) -> str:
        texts = (f"**{escaped(cell.text)}**" if cell.best else escaped(cell.text) for cell in cells)
        return f"| {' | '.join(texts)} |"

    lines = [
        line([Cell(name) for name in table.header]),
        "|---|" + "---:|" * (len(table.header) - 1),
        *map(line, (*table.games, *table.aggregates)),
        "",
        escaped(table.caption),
        *([""] if notes else []),
        *(f"- {escaped(note)}" for note in notes),
    ]
    return "\n".join(lines) + "\n"


def to_tex(table: GameTable, notes: Sequence[str]) -> str:
    """A `tabular` for \\input. Its caption and notes are comments, as a paper will want to word its own."""

    def number(cell: Cell) -> str:
        text = tex_text(cell.text.replace("-", "\N{MINUS SIGN}"))
        return f"\\textbf{{{text}}}" if cell.best else text

    def lines(rows: Sequence[Sequence[Cell]]) -> list[str]:
        return [" & ".join([tex_text(name.text), *map(number, cells)]) + r" \\" for name, *cells in rows]

    def heading(label: str) -> str:
        # A line for each setting keeps the columns narrow. A comma in brackets is part of a value.
        parts = [tex_text(part) for part in re.split(r", (?![^(]*\))", label)]
        return parts[0] if len(parts) == 1 else "\\shortstack[r]{" + r"\\".join(parts) + "}"

    tabular = [
        f"\\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        " & ".join(map(heading, table.header)) + r" \\",
        r"\midrule",
        *lines(table.games),
        *([r"\midrule", *lines(table.aggregates)] if table.aggregates else []),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    preamble = [
        r"% Needs \usepackage{booktabs}.",
        f"% Caption: {tex_text(table.caption)}",
        *(f"% Note: {tex_text(note)}" for note in notes),
    ]
    if any(r"\scriptorlatin{" in line for line in (*preamble, *tabular)):
        preamble += [
            r"% Other scripts are spelt in Latin letters. With fonts for them, add \newcommand{\scriptorlatin}[2]{#1}.",
            f"{TEX_MACRO}%",
        ]
    return "\n".join([*preamble, *tabular]) + "\n"
