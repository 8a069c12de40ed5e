"""Aligns a table's columns for the terminal."""

from collections.abc import Iterable, Sequence

from batch_rl.console.wording import plain


def table_lines(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> list[str]:
    """Returns a line for each row, with the columns numbered in `right` aligned to the right.

    All rows must be equally long. Each cell is shown as plain text, and is never cut or wrapped.
    """
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(text_width, column)) for column in zip(*cells, strict=True)]

    def padded(text: str, column: int) -> str:
        padding = " " * (widths[column] - text_width(text))
        return padding + text if column in right else text + padding

    return ["  ".join(padded(text, column) for column, text in enumerate(row)).rstrip() for row in cells]


def text_width(text: str) -> int:
    """Returns how many columns of a terminal `text` fills. A Chinese character fills two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Imported late, so that `status` and `inspect` start quickly.

    return cell_len(text)
