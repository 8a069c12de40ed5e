"""The text of a run's `config.gin`: its imports, and then one line for each binding. It needs neither gin nor JAX."""

import re
from collections.abc import Mapping, Sequence


def gin_text(imports: Sequence[str], bindings: Mapping[str, str]) -> str:
    lines = [f"import {module}" for module in imports]
    group = None
    for name, value in bindings.items():
        if lines and group != name.rpartition(".")[0]:
            lines.append("")
        group = name.rpartition(".")[0]
        lines.append(f"{name} = {value}")
    return "\n".join(lines) + "\n"


def split_gin_text(text: str) -> tuple[list[str], dict[str, str]]:
    """The inverse of `gin_text`. It evaluates nothing, and leaves out a last line that was cut off."""
    return re.findall(r"^import (\S+)\n", text, re.M), dict(re.findall(r"^([\w./]+) = (.*)\n", text, re.M))
