"""Fills in the Jinja templates that ship inside a package."""

from collections.abc import Callable

from markupsafe import Markup


def fill_template(package: str, name: str, show: Callable[[object], str], /, **values: object) -> str:
    """Returns the template's text. `show` formats and escapes each value that is not a macro's, or marked `| safe`."""
    import jinja2  # Imported late, since most exports write no card.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else Markup(show(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(values)
