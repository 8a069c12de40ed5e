"""The ranges that a config's numbers must lie in, as annotations of the parameters that they are bound to.

A parameter that is a plain `int` or `float` must be at least 0. Upper limits catch slips that would make a run hang.
"""

import math
from typing import Annotated, NamedTuple


class Range(NamedTuple):
    """Both ends are included, as in `num_envs: Annotated[int, Range(1, 1024)]`."""

    low: float
    high: float = math.inf
    wording: str | None = None  # How a message says it, if not by its ends.


Count = Annotated[int, Range(1)]
Width = Annotated[int, Range(1, 65_536)]  # The units of a layer.
HeadSize = Annotated[int, Range(1, 10_000)]  # Quantiles or the like, per action.
Atoms = Annotated[int, Range(2, 10_000)]
Share = Annotated[float, Range(0, 1)]
Positive = Annotated[float, Range(1e-300, wording="above 0")]
BelowOne = Annotated[float, Range(0, math.nextafter(1, 0), "at least 0 and below 1")]
