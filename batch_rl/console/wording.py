"""Formats durations, sizes, counts, switches and untrusted text for printing."""

import itertools
from collections.abc import Callable, Iterable


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_range(ends: Iterable[float], form: Callable[[float], str]) -> str:
    """Returns a phrase such as "2 GB to 9 GB", or only "2 GB" if both ends read the same."""
    return " to ".join(dict.fromkeys(map(form, ends)))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def on_or_off(setting: object) -> str:
    return "on" if setting else "off"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Returns a phrase such as "shard 3" or "shards 0-49, 52". It lists at most five ranges."""
    ordered = sorted(set(numbers))
    groups = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in group] for _, group in groups]
    words = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    rest = f" and {sum(map(len, spans[5:])):,} more" if spans[5:] else ""
    return f"{noun}{'s' if len(ordered) > 1 else ''} {', '.join(words[:5])}{rest}"


def plain(value: object) -> str:
    r"""Returns one line of text, in which a newline, a tab or an escape code is spelt out, as in \n."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
