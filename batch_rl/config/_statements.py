"""Reads gin files and command-line bindings into statements, without applying any."""

import ast
import itertools
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gin import config_parser

from batch_rl.errors import UserError, suggest

_MAX_BYTES = 2**20
_MAX_FILES = 100  # Each reading of a file counts, since files that include each other twice multiply.
SAVED, FLAG, ARGUMENTS = (
    "the saved config",
    "--gin_bindings",
    "The arguments",
)  # Where a statement is, if in no file.
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "_configs" if (_PACKAGE / "_configs").is_dir() else _PACKAGE.parent / "configs"
_SHIPPED_NAMES = {
    "batch_rl/baselines/configs/": "",
    "batch_rl/fixed_replay/configs/": "offline/",
    "configs/": "",
}
# A one-line binding whose value is not gin: a word that lost its quotes to the shell, or `false`.
_BARE_VALUE = re.compile(r"(?P<left>\s*[\w./]+\s*=\s*)(?P<value>[^\s'\"@%\[({#][^'\"#=]*?)\s*(?:#.*)?")


@dataclass(frozen=True)
class Reference:
    """A gin value that names a configurable: `@name`, or `@name()` if `call` is set."""

    name: str
    call: bool = False

    def __repr__(self) -> str:
        return f"@{self.name}{'()' if self.call else ''}"


@dataclass(frozen=True)
class Macro:
    """A gin value that names a macro or a constant: `%name`."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True)
class BareWord:
    """A value typed without quotes. Its parameter's type decides what it means."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Binding:
    """A gin statement `selector.parameter = value`, or a macro's definition `selector = value`."""

    selector: str  # The class or function, such as "Agent", with any gin scope before it.
    parameter: str  # Empty if the statement defines a macro.
    value: Any
    where: str

    @property
    def name(self) -> str:
        return f"{self.selector}.{self.parameter}" if self.parameter else self.selector

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")


@dataclass(frozen=True)
class Import:
    module: str
    where: str


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        return Reference(name, evaluate)

    def macro(self, name: str) -> Macro | BareWord:
        # `_quote_bare_value` smuggles bare words through gin's parser as macros.
        return BareWord(bytes.fromhex(name[6:]).decode()) if name.startswith("_bare_") else Macro(name)


def read_statements(files: Sequence[str], bindings: Sequence[str], text: str = "") -> list[Binding | Import]:
    """Returns the statements of `text`, then of the files, then of the bindings, with includes expanded."""
    count = itertools.count(1)
    statements = list(_parse(text, SAVED, (), count))
    for entry in files:
        for name in [entry] if Path(entry).is_file() else entry.split(","):
            statements += _read_file(find_config(name.strip()), (), count)
    for binding in bindings:
        statements += _parse(binding.strip(), FLAG, (), count)
    return statements


def file_of(statement: Binding | Import) -> Path | None:
    """Returns the file that a statement was read from, or None if it was in none."""
    file = statement.where.rpartition(", line ")[0]
    return Path(os.path.abspath(file)) if file else None


def find_config(name: str, beside: Path | None = None, *, included: bool = False) -> Path:
    """Returns the path of a gin file, or raises UserError.

    It looks in the folder `beside`, then at `name` itself, and then among the shipped configs, for a name such
    as "configs/dqn.gin". An `included` file may also name a shipped config without its folder, as in "dqn.gin".
    """
    plain = name.removeprefix("./")
    shipped = [
        SHIPPED / new / plain[len(old) :] for old, new in _SHIPPED_NAMES.items() if plain.startswith(old)
    ]
    for path in (
        *([beside / name] if beside else []),
        Path(os.path.expanduser(name)),
        *shipped,
        *[SHIPPED / name] * included,
    ):
        if os.path.isfile(path):
            return path
    known = [f"configs/{path.relative_to(SHIPPED)}" for path in SHIPPED.rglob("*.gin")]
    hint = suggest(plain, known) or suggest(f"configs/{Path(name).name}", known)
    raise UserError(f"There is no gin file at {Path(name).absolute()}.{hint}")


def _read_file(path: Path, parents: tuple[Path, ...], count: Iterator[int]) -> Iterator[Binding | Import]:
    if next(count) > _MAX_FILES:
        raise UserError(
            f"A config may read at most {_MAX_FILES} gin files, counting each include, and {path} is one more. "
            "Include each file once."
        )
    if path.resolve() in parents:
        raise UserError(f"{path} includes itself. Remove one of the include lines.")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is larger than 1 MB, so it is not a gin file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from error
    return _parse(text, str(path), (*parents, path.resolve()), count)


def _parse(
    text: str, source: str, parents: tuple[Path, ...], count: Iterator[int]
) -> Iterator[Binding | Import]:
    lines = re.split(r"\r\n|\r|\n", text.replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a"))
    statements = []
    try:
        parser = config_parser.ConfigParser("\n".join(map(_quote_bare_value, lines)) + "\n", _Delegate())
        statements.extend(parser)
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError, RecursionError) as error:
        number = min(getattr(error, "lineno", None) or len(lines), len(lines))
        where = f"{source}, line {number}" if parents else source
        raise UserError(
            f"{where}: cannot read `{lines[number - 1].strip()[:80]}`. A binding looks like "
            "Runner.num_iterations = 10, or Environment.game_name = 'Pong'."
        ) from error
    for statement in statements:
        where = f"{source}, line {statement.location.line_num}" if parents else source
        if isinstance(statement, config_parser.IncludeStatement):
            yield from _read_file(
                find_config(statement.filename, parents[-1].parent if parents else None, included=True),
                parents,
                count,
            )
        elif isinstance(statement, config_parser.ImportStatement):
            yield Import(statement.module, where)
        elif isinstance(statement, config_parser.BindingStatement):
            selector = f"{statement.scope}/{statement.selector}" if statement.scope else statement.selector
            yield Binding(selector, statement.arg_name, statement.value, where)


def _quote_bare_value(line: str) -> str:
    """Rewrites a value that gin cannot parse, such as `Pong` or `false`, as a macro that `_Delegate` decodes."""
    match = _BARE_VALUE.fullmatch(line)
    if not match or match["value"].endswith("\\"):
        return line
    try:
        if not isinstance(ast.literal_eval(match["value"]), tuple):  # 250,000 is not the pair (250, 0).
            return line
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    return f"{match['left']}%_bare_{match['value'].encode().hex()}"
