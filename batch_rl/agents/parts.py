"""Lets a run's gin bindings reach a shipped loss or network wherever it is called, also from the user's own code.

Gin keeps its bindings in one table for the whole process. These belong to one run, so runs on other threads and the
calling program's own gin config do not disturb them.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

Part = TypeVar("Part", bound=Callable[..., Any])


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
    """Marks a function or a class as a part, whose arguments `PartBindings` can fill in."""
    function = part.__init__ if inspect.isclass(part) else part
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if bindings := _current.get():
            for name in list(signature.parameters)[len(args) :]:
                if name not in kwargs and (key := f"{part.__name__}.{name}") in bindings.values:
                    kwargs[name] = bindings.values[key]
                    bindings.read.add(key)
        return function(*args, **kwargs)

    call.__signature__ = signature  # type: ignore[attr-defined]  # Gin does not look behind `wraps`.
    if inspect.isclass(part):
        part.__init__ = call  # type: ignore[method-assign]
        return part
    return cast(Part, call)
