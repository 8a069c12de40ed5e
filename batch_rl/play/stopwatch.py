"""Measures where an iteration's time goes."""

import time
from collections.abc import Iterable


class Stopwatch:
    """Charges every moment of a loop to one of its parts, such as "acting"."""

    def __init__(self, parts: Iterable[str]):
        self.seconds = dict.fromkeys(parts, 0.0)
        self._last = time.perf_counter()

    def lap(self, part: str) -> None:
        """Charges the time since the last lap to `part`."""
        now = time.perf_counter()
        self.seconds[part] += now - self._last
        self._last = now
