"""What all of a report's pictures share: their style, each experiment's colour, and saving them."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from rich.cells import cell_len

from batch_rl.report._lettering import drawable, fonts_for

_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "batch_rl",
    "text.parse_math": False,  # Names are text, even with a $ in them.
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "legend.fontsize": "small",
}
_NO_STAMPS = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
_BREAKS = ("(?<=, )", "(?<= )", "(?<=[=/])", "(?<=[_-])", "")  # Where a label may be broken, best first.
_DASHES = ("-", "--", ":", "-.")

# A font that is there only for a label's script may have no bold face, which is no fault.
logging.getLogger("matplotlib.font_manager").addFilter(lambda record: "font weight" not in str(record.msg))


class Picture(Figure):
    kind = "svg"

    def lettered(self, text: str, width: int = 1000) -> str:
        """Returns a user's text as this picture can show it, broken between its settings into lines of that width."""
        shown = (
            text if self.kind == "svg" else drawable(text)
        )  # A browser draws an SVG's text, in its own fonts.
        lines = [""]
        for piece in _pieces(shown, width, _BREAKS):
            if lines[-1] and cell_len(lines[-1] + piece.rstrip()) > width:
                lines.append("")
            lines[-1] += piece
        return "\n".join(line.rstrip() for line in lines)


def _pieces(text: str, width: int, breaks: Sequence[str]) -> list[str]:
    """Cuts text that is too wide at the first kind of break, and what is still too wide at the next."""
    if cell_len(text.rstrip()) <= width or not breaks:
        return [text]
    return [piece for part in re.split(breaks[0], text) for piece in _pieces(part, width, breaks[1:])]


@contextlib.contextmanager
def drawing(
    out: io.BytesIO, kind: str, width: float, height: float, texts: Iterable[str] = ()
) -> Iterator[Picture]:
    """Yields a figure of this size in inches, and then writes it to `out` as "svg" or "pdf".

    A PDF embeds the fonts that `texts` need.
    """
    style: Any = {**_STYLE, "font.size": 9}
    if kind == "pdf":
        fonts = fonts_for(texts)
        # Many venues refuse Type 3. But matplotlib embeds OpenType fonts, such as Noto's CJK, wrongly as Type 42.
        style |= {"font.size": 8, "font.family": fonts, "pdf.fonttype": 42 if len(fonts) == 1 else 3}
    with (
        matplotlib.rc_context(matplotlib.rcParamsDefault | style | {"backend": "agg"}),
        warnings.catch_warnings(),
    ):
        if kind == "svg":
            warnings.filterwarnings(
                "ignore", r"Glyph \d+ .* missing from|Matplotlib currently does not support"
            )
        figure = Picture(figsize=(width, height), layout="constrained")
        figure.kind = kind
        yield figure
        for axes in figure.axes:
            _widen_ties(axes)
        figure.savefig(out, format=kind, metadata=_NO_STAMPS[kind])


def _widen_ties(axes: Any) -> None:
    """Gives an axis on which all values tie, or nearly, a range whose ticks have few digits."""
    for limits, set_limits in ((axes.get_xlim(), axes.set_xlim), (axes.get_ylim(), axes.set_ylim)):
        middle = sum(limits) / 2
        if abs(limits[1] - limits[0]) < abs(middle) / 100:
            set_limits(middle - abs(middle) / 20, middle + abs(middle) / 20)


def look_of(number: int) -> dict[str, Any]:
    """The line of the experiment with this number. After ten, the colours repeat with other dashes."""
    return {"color": f"C{number % 10}", "linestyle": _DASHES[number // 10 % len(_DASHES)]}


def count_along_x(axes: Any, name: str) -> None:
    """Makes x a count of steps or updates, from 0. Call it once all lines are drawn."""
    axes.set_xlabel(name)
    axes.set_xlim(0, max(1, 1.05 * axes.dataLim.x1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def legend_below(figure: Picture, entries: dict[str, Any], characters: int) -> None:
    """Adds a legend in as many columns as fit a line of that many characters, and makes the figure taller for it."""
    names = [figure.lettered(label, characters - 6) for label in entries]
    longest = max(cell_len(line) for name in names for line in name.splitlines())
    columns = max(1, min(len(names), characters // (longest + 6)))
    legend = figure.legend(
        entries.values(), names, loc="outside lower left", ncols=columns, columnspacing=1, labelspacing=0.25
    )
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
