"""Fills in the Jinja templates that ship inside a package."""

from collections.abc import Callable

import jinja2


def fill_template(package: str, name: str, escape: Callable[[str], str], /, **values: object) -> str:
    """Returns the template's text. Each value passes through `escape`, unless the template marks it `| safe`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        finalize=lambda value: value if hasattr(value, "__html__") else escape(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(values)
