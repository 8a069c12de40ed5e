"""Points an error message at the user's own code."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

from batch_rl.errors import UserError
from batch_rl.usercode.modules import is_library


def _is_own(path: str) -> bool:
    return not path.startswith(("<frozen", "<string")) and not is_library(path)


def defined_at(part: Any) -> str:
    """Returns " (name, in file, line 12)" for a function or class that the user wrote, and otherwise ""."""
    with contextlib.suppress(OSError, TypeError, AttributeError):  # Python's own prompt keeps no source.
        part = inspect.unwrap(getattr(part, "func", part))
        if _is_own(path := inspect.getfile(part)):
            return f" ({part.__name__}, in {path}, line {inspect.getsourcelines(part)[1]})"
    return ""


def own_line(error: BaseException) -> str | None:
    """Returns the last line of the user's code in the error's traceback, with its file and number, or None."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_own(frame.filename)]
    return f"{own[-1].filename}, line {own[-1].lineno}, in {own[-1].name}: `{own[-1].line}`" if own else None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


@contextlib.contextmanager
def blaming(binding: str) -> Iterator[None]:
    """Turns an error from the user's code into a short UserError, since a traceback through JAX fills a screen.

    `binding` names the part that is running, such as "Agent.loss". An error whose traceback has no line of the user's
    code is raised unchanged.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not (line := own_line(error)):
            raise
        raise UserError(f"{binding} failed at {line}\n{type(error).__name__}: {first_line(error)}") from error
