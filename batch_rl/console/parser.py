"""The parser of every command, with a method for each kind of flag."""

import argparse
import os
from collections.abc import Callable
from typing import Any, NoReturn

from absl.flags import argparse_flags

from batch_rl.arguments import as_switch
from batch_rl.console.address import without_secrets
from batch_rl.console.output import say
from batch_rl.errors import UserError


class Parser(argparse_flags.ArgumentParser):
    """Takes absl's own flags too, such as --flagfile and the --alsologtostderr of old scripts.

    A flag is declared as it is typed, as in "--output=FILE". Its help gains its `default`, if it has one.
    """

    def __init__(self, **options: Any):
        from absl import logging  # noqa: F401  (defines its flags)

        super().__init__(allow_abbrev=False, **options)
        self._add: Callable[..., object] = self.add_argument

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{without_secrets(message)}. See {self.prog} --help.")

    def heading(self, title: str) -> None:
        """Lists the flags that follow under this title in --help."""
        self._add = self.add_argument_group(title).add_argument

    def argument(self, name: str, shown: str, help: str, **options: Any) -> None:
        self._add(name, metavar=shown, help=help, **options)

    def switch(self, flag: str, help: str) -> None:
        self._add(flag, action="store_true", help=help)

    def option(self, flag: str, help: str, default: object = None, **options: Any) -> None:
        name, _, value = flag.partition("=")
        if default:
            help += f"; default: {default:,}" if isinstance(default, int) else f"; default: {default}"
        self._add(name, metavar=value or None, default=default, help=help.replace("%", "%%"), **options)

    def count(self, flag: str, help: str, default: int | None = None, **options: Any) -> None:
        """Adds a flag whose value is a whole number of at least 1."""
        self.option(flag, help, default, type=positive, **options)

    def repeatable(self, flag: str, help: str, **options: Any) -> None:
        self.option(flag, help, **{"default": [], "action": "append", **options})

    def selection(self, flag: str, help: str, default: str | None = None) -> None:
        """Adds a flag that users take to be repeatable. The last value wins, and a note says how to have both."""
        self.option(flag, help, default, action=_LastOne)


class _LastOne(argparse._StoreAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier is not self.default and earlier != values:
            both = f"For both, write --{self.dest}={earlier},{values}."
            if self.dest == "subset":
                both = (
                    f"For the second within the first, write --subset={earlier}+{values}. For a run on each, "
                    f"use batch-rl launch --sweep=subset={earlier},{values}."
                )
            say(f"Note: --{self.dest} is given twice, and only the last, {values}, counts. {both}")
        setattr(namespace, self.dest, values)


def _rejection(text: str, reason: str) -> argparse.ArgumentTypeError:
    # A flag whose value is optional takes the path that follows it.
    if os.path.exists(text) and not text.isdecimal():
        reason += ". Put the path before the flag"
    return argparse.ArgumentTypeError(f"'{text}' is {reason}")


def boolean(text: str) -> bool:
    try:
        return as_switch("The flag", text)
    except UserError:
        raise _rejection(text, "neither true nor false") from None


def natural(text: str, least: int = 0) -> int:
    """A whole number, also as 1e6 or 1_000_000."""
    try:
        number = float(text)
    except ValueError:
        number = -1
    if not least <= number < 2**53 or number != int(number):
        raise _rejection(text, f"not a whole number of at least {least}")
    return int(number)


def positive(text: str) -> int:
    return natural(text, 1)
