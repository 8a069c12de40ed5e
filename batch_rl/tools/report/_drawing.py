"""What all of a report's pictures share: their style, each experiment's colour, and saving them."""

import contextlib
import io
import textwrap
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "batch_rl",
    "pdf.fonttype": 42,  # Many venues refuse the default, which is Type 3.
    "text.parse_math": False,  # Names are text, even with a $ in them.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "legend.fontsize": "small",
}
_NO_STAMPS = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
_DASHES = ("-", "--", ":", "-.")


@contextlib.contextmanager
def drawing(out: io.BytesIO, kind: str, width: float, height: float) -> Iterator[Figure]:
    """Yields a figure of this size in inches, and then writes it to `out` as "svg" or "pdf"."""
    style: Any = {**_STYLE, "font.size": 8 if kind == "pdf" else 9}
    with matplotlib.rc_context(matplotlib.rcParamsDefault | style | {"backend": "agg"}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(out, format=kind, metadata=_NO_STAMPS[kind])


def look_of(number: int) -> dict[str, Any]:
    """The line of the experiment with this number. After ten, the colours repeat with other dashes."""
    return {"color": f"C{number % 10}", "linestyle": _DASHES[number // 10 % len(_DASHES)]}


def count_along_x(axes: Any, name: str) -> None:
    axes.set_xlabel(name)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def wrapped(label: str, width: int) -> str:
    """Breaks a long label into lines, between its settings."""
    return textwrap.fill(label, width, break_on_hyphens=False)


def legend_below(figure: Figure, entries: dict[str, Any], characters: int) -> None:
    """Adds a legend in as many columns as fit a line of that many characters, and makes the figure taller for it."""
    names = [wrapped(label, characters - 6) for label in entries]
    longest = max(len(line) for name in names for line in name.splitlines())
    columns = max(1, min(len(names), characters // (longest + 6)))
    legend = figure.legend(
        entries.values(), names, loc="outside lower left", ncols=columns, columnspacing=1, labelspacing=0.25
    )
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
