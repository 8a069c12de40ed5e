"""What all of a report's pictures share: their style, room for users' text, and saving them."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from batch_rl.console.table import text_width
from batch_rl.report._lettering import drawable, fonts_for

_STYLE = {
    "backend": "agg",
    "svg.fonttype": "none",
    "svg.hashsalt": "batch_rl",
    "text.parse_math": False,  # Names are text, even with a $ in them.
    "font.size": 9,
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

# A font that is there only for a label's script may have no bold face, which is no fault.
logging.getLogger("matplotlib.font_manager").addFilter(lambda record: "font weight" not in str(record.msg))


class Picture(Figure):
    kind = "svg"

    @property
    def characters(self) -> int:
        """About how many characters of small text fit across it."""
        return round(self.get_figwidth() * 17)

    def lettered(self, text: str, width: int) -> str:
        """Returns a user's text as this picture can show it, broken between its settings into lines of that width."""
        # A browser draws an SVG's text, in its own fonts.
        shown = text if self.kind == "svg" else drawable(text)
        lines = [""]
        for piece in _pieces(shown, width, _BREAKS):
            if lines[-1] and text_width(lines[-1] + piece.rstrip()) > width:
                lines.append("")
            lines[-1] += piece
        return "\n".join(line.rstrip() for line in lines)

    def legend_below(self, entries: Mapping[str, Artist]) -> None:
        """Adds a legend in as many columns as fit, and makes the picture taller for it."""
        names = [self.lettered(label, self.characters - 6) for label in entries]
        longest = max(text_width(line) for name in names for line in name.split("\n"))
        columns = max(1, min(len(names), self.characters // (longest + 6)))
        legend = self.legend(
            entries.values(),
            names,
            loc="outside lower left",
            ncols=columns,
            columnspacing=1,
            labelspacing=0.25,
        )
        self.set_figheight(self.get_figheight() + legend.get_window_extent().height / self.dpi)


def _pieces(text: str, width: int, breaks: Sequence[str]) -> list[str]:
    """Cuts text that is too wide at the first kind of break, and what is still too wide at the next."""
    if text_width(text.rstrip()) <= width or not breaks:
        return [text]
    return [piece for part in re.split(breaks[0], text) for piece in _pieces(part, width, breaks[1:])]


def render(draw: Callable[[Picture], object], kind: str, inches: float, texts: Iterable[str] = ()) -> bytes:
    """Returns the "svg" or "pdf" file of a picture that is `inches` wide. `draw` fills it, and sets its height.

    A PDF embeds the fonts that `texts` need.
    """
    style: Any = matplotlib.rcParamsDefault | _STYLE
    if kind == "pdf":
        fonts = fonts_for(texts)
        # Many venues refuse Type 3. But matplotlib embeds OpenType fonts, such as Noto's CJK, wrongly as Type 42.
        style |= {"font.size": 8, "font.family": fonts, "pdf.fonttype": 42 if len(fonts) == 1 else 3}
    out = io.BytesIO()
    with matplotlib.rc_context(style), warnings.catch_warnings():
        if kind == "svg":
            warnings.filterwarnings("ignore", r"Glyph \d+ .* missing|Matplotlib currently does not support")
        picture = Picture(figsize=(inches, 1), layout="constrained")
        picture.kind = kind
        draw(picture)
        for axes in picture.axes:
            _widen_ties(axes)
        picture.savefig(out, format=kind, metadata=_NO_STAMPS[kind])
    return out.getvalue()


def _widen_ties(axes: Axes) -> None:
    """Gives an axis on which all values tie, or nearly, a range whose ticks have few digits."""
    for limits, set_limits in ((axes.get_xlim(), axes.set_xlim), (axes.get_ylim(), axes.set_ylim)):
        middle = sum(limits) / 2
        if abs(limits[1] - limits[0]) < abs(middle) / 100:
            set_limits(middle - abs(middle) / 20, middle + abs(middle) / 20)
