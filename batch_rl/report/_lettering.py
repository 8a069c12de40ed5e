"""Makes users' names legible where not every character can be shown: in a PDF's fonts, and in pdfLaTeX."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterable

from anyascii import anyascii
from matplotlib import font_manager

_FONT = "DejaVu Sans"  # It comes with matplotlib, and has the Latin, Greek and Cyrillic letters.
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega"
)
_TEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"±": r"$\pm$", "†": r"$^\dagger$", "\N{MINUS SIGN}": "$-$", "\N{EN DASH}": "--"},
    **{char: f"$\\{name}$" for char, name in zip("αβγδεζηθικλμνξπρστυφχψω", _GREEK.split(), strict=True)},
}
# The letters of Latin-1 that pdfLaTeX's default fonts have.
_BEYOND_TEX = re.compile(f"([^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ{re.escape(''.join(_TEX))}]+)")
# A paper that can set the script defines this first, to give its first argument.
TEX_MACRO = r"\providecommand{\scriptorlatin}[2]{#2}"


def in_ascii(text: str) -> str:
    """Spells text in Latin letters, as "ZhuanJia" for Chinese "expert", or as U+XXXX where there is no spelling."""
    return anyascii(text) or " ".join(f"U+{ord(char):04X}" for char in text)


def tex_text(text: str) -> str:
    """Returns TeX that prints `text`, and compiles with no package. Other scripts need `TEX_MACRO`."""

    def escaped(piece: str) -> str:
        parts = re.split("(?<=-)(?=-)", piece)  # Or TeX would join hyphens into a dash.
        return "{}".join("".join(_TEX.get(char, char) for char in part) for part in parts)

    pieces = _BEYOND_TEX.split(unicodedata.normalize("NFC", text))
    return "".join(
        f"\\scriptorlatin{{{piece}}}{{{escaped(in_ascii(piece))}}}" if place % 2 else escaped(piece)
        for place, piece in enumerate(pieces)
    )


def fonts_for(texts: Iterable[str]) -> list[str]:
    """Returns the families of the installed fonts that it takes to draw these texts, the usual one first."""
    needed = (_font_with(char) for char in sorted(set("".join(texts))))
    return list(dict.fromkeys([_FONT, *filter(None, needed)]))


def drawable(text: str) -> str:
    """Returns `text`, with the characters that no installed font has spelt in Latin letters."""
    return "".join(char if _font_with(char) else in_ascii(char) for char in text)


@functools.cache
def _font_with(char: str) -> str | None:
    """Tries the usual font first, and then those without serifs. Last Resort has only a box for each script."""
    if char.isascii():
        return _FONT
    fonts = [
        font
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight in (400, "normal") and "Last Resort" not in font.name
    ]
    fonts.sort(key=lambda font: (font.name != _FONT, "Sans" not in font.name, font.name))
    return next((font.name for font in fonts if ord(char) in _characters(font.fname)), None)


@functools.cache
def _characters(path: str) -> frozenset[int]:
    if not os.path.isfile(path):  # Matplotlib's list of fonts outlives those that are removed.
        return frozenset()
    return frozenset(font_manager.get_font(path).get_charmap())
