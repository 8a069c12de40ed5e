"""The *parts*: the shipped networks, torsos, losses and other functions that a config can name with `@`.

A run's bindings reach a part wherever it is called, also from the user's own code. Gin keeps its bindings in one table
for the whole process. These belong to one run, so other threads' runs and the caller's gin config do not disturb them.
"""

import contextlib
import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar, cast

Part = TypeVar("Part", bound=Callable[..., Any])

PARTS: dict[str, Callable[..., Any]] = {}  # By name. `bindable` fills it.


class Range(NamedTuple):
    """The values that a config may bind, with both ends included, as in `num_envs: Annotated[int, Range(1, 1024)]`.

    A parameter that is a plain `int` or `float` must be at least 0. Upper limits catch slips that would hang a run.
    """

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


@dataclass(frozen=True, eq=False)
class PartBindings:
    """The values that a config gives to the parts' parameters, by names such as "cql_loss.minq_weight"."""

    values: Mapping[str, Any] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # The names that some call has taken so far.

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, a call of a part gets these values for the arguments that it leaves out."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[PartBindings | None] = contextvars.ContextVar("part_bindings", default=None)


def bindable(part: Part) -> Part:
    """Makes a function or a class a part. A config can then name it, and bind each parameter that has a default."""
    if inspect.isclass(part):
        part.__init__ = _taking_bindings(part.__init__, part.__name__)  # type: ignore[method-assign]
    elif part.__defaults__ or part.__kwdefaults__:
        part = _taking_bindings(part, part.__name__)
    PARTS[part.__name__] = part
    return part


def _taking_bindings(function: Part, owner: str) -> Part:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if bindings := _current.get():
            for name in list(signature.parameters)[len(args) :]:
                if name not in kwargs and (key := f"{owner}.{name}") in bindings.values:
                    kwargs[name] = bindings.values[key]
                    bindings.read.add(key)
        return function(*args, **kwargs)

    call.__signature__ = signature  # type: ignore[attr-defined]  # Gin does not look behind `wraps`.
    return cast(Part, call)
