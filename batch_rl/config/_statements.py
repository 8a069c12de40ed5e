"""Reads gin files and command-line bindings into statements, without applying any."""

import ast
import os
import re
import tokenize
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gin import config_parser

from batch_rl.errors import UserError, suggest

_MAX_BYTES = 2**20
_MAX_FILES = 100  # Each reading of a file counts, since files that include each other twice multiply.
# Where a statement is, if it is in no file.
SAVED, FLAG, ARGUMENTS = "the saved config", "--gin_bindings", "The arguments"
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "_configs" if (_PACKAGE / "_configs").is_dir() else _PACKAGE.parent / "configs"
_FOLDERS = {"batch_rl/baselines/configs/": "", "batch_rl/fixed_replay/configs/": "offline/", "configs/": ""}
CONSTANTS = {"true": True, "false": False, "none": None}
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
    """A gin statement `selector.parameter = value`, or a macro's definition `name = value`."""

    name: str
    value: Any
    where: str  # A file and line, or else SAVED, FLAG or ARGUMENTS.
    file: Path | None = None

    @property
    def selector(self) -> str:
        """The class or function, such as "Agent", with any gin scope and modules before it. A macro has none."""
        return self.name.rpartition(".")[0]

    @property
    def owner(self) -> str:
        """The selector without the modules before it."""
        return self.selector.rpartition(".")[2]

    @property
    def parameter(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def plain_value(self) -> Any:
        """The value, with a bare word read as text, or as a constant if it is `true`, `false` or `none`."""
        if isinstance(self.value, BareWord):
            return CONSTANTS.get(self.value.text.lower(), self.value.text)
        return self.value

    def rewritten(self, name: str, value: Any) -> "Binding":
        """Returns another binding that stands in this one's place."""
        return replace(self, name=name, value=value)

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")


def last_value(bindings: Sequence[Binding], name: str, default: Any = None) -> Any:
    """Returns the plain value of the last binding of `name`, which is the one that counts."""
    return next((binding.plain_value for binding in reversed(bindings) if binding.name == name), default)


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        return Reference(name, evaluate)

    def macro(self, name: str) -> Macro | BareWord:
        # `_quote_bare_value` smuggles bare words through gin's parser as macros.
        return BareWord(bytes.fromhex(name[6:]).decode()) if name.startswith("_bare_") else Macro(name)


@dataclass
class Statements:
    """What some gin files and bindings say, in order, with their includes expanded."""

    bindings: list[Binding] = field(default_factory=list)
    imports: dict[str, str] = field(default_factory=dict)  # Each module, and where it is imported.
    files: list[Path] = field(default_factory=list)  # An entry for each reading.

    def add_file(self, path: Path, including: tuple[Path, ...] = ()) -> None:
        """`including` are the files whose includes have led to this one."""
        if len(self.files) == _MAX_FILES:
            raise UserError(
                f"A config may read at most {_MAX_FILES} gin files, counting each include, and {path} is one more. "
                "Include each file once."
            )
        if path.resolve() in including:
            raise UserError(f"{path} includes itself. Remove one of the include lines.")
        self.files.append(file := Path(os.path.abspath(path)))
        self.add_text(_read_file(path), str(path), file, (*including, path.resolve()))

    def add_text(
        self, text: str, source: str, file: Path | None = None, including: tuple[Path, ...] = ()
    ) -> None:
        """`source` says in messages where the text is from."""

        def place(line: int) -> str:
            return f"{source}, line {line}" if file else source

        for statement in _parse(text, place):
            where = place(statement.location.line_num)
            if isinstance(statement, config_parser.IncludeStatement):
                beside = including[-1].parent if including else None
                self.add_file(find_config(statement.filename, beside, included=True), including)
            elif isinstance(statement, config_parser.ImportStatement):
                self.imports[statement.module] = where
            elif isinstance(statement, config_parser.BindingStatement):
                scope = f"{statement.scope}/" if statement.scope else ""
                name = f"{scope}{statement.selector}.{statement.arg_name}".removesuffix(".")
                self.bindings.append(Binding(name, statement.value, where, file))


def read_statements(files: Sequence[str], bindings: Sequence[str], text: str) -> Statements:
    """Reads `text`, then the files, and then the bindings."""
    statements = Statements()
    statements.add_text(text, SAVED)
    for entry in files:
        for name in [entry] if Path(entry).is_file() else entry.split(","):
            statements.add_file(find_config(name.strip()))
    for binding in bindings:
        statements.add_text(binding.strip(), FLAG)
    return statements


def find_config(name: str, beside: Path | None = None, *, included: bool = False) -> Path:
    """Returns the path of a gin file, or raises UserError.

    It looks in the folder `beside`, then at `name` itself, and then among the shipped configs, for a name such
    as "configs/dqn.gin". An `included` file may also name a shipped config without its folder, as in "dqn.gin".
    """
    plain = name.removeprefix("./")
    paths = [beside / name] if beside else []
    paths.append(Path(os.path.expanduser(name)))
    paths += [SHIPPED / new / plain[len(old) :] for old, new in _FOLDERS.items() if plain.startswith(old)]
    paths += [SHIPPED / name] if included else []
    if found := next(filter(os.path.isfile, paths), None):
        return found
    known = [f"configs/{path.relative_to(SHIPPED)}" for path in SHIPPED.rglob("*.gin")]
    hint = suggest(plain, known) or suggest(f"configs/{Path(name).name}", known)
    raise UserError(f"There is no gin file at {Path(name).absolute()}.{hint}")


def _read_file(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is larger than 1 MB, so it is not a gin file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from error


def _parse(text: str, place: Callable[[int], str]) -> list[Any]:
    """Returns gin's statements. `place` words a line's number for an error."""
    lines = re.split(r"\r\n|\r|\n", text.replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a"))
    try:
        return list(config_parser.ConfigParser("\n".join(map(_quote_bare_value, lines)) + "\n", _Delegate()))
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError, RecursionError) as error:
        number = min(getattr(error, "lineno", None) or len(lines), len(lines))
        raise UserError(
            f"{place(number)}: cannot read `{lines[number - 1].strip()[:80]}`. A binding looks like "
            "Runner.num_iterations = 10, or Environment.game_name = 'Pong'."
        ) from error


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
