"""Filling in the Jinja2 template of a generated file."""

from collections.abc import Iterator
from functools import cache

import jinja2


def render(package: str, template: str, /, **values: object) -> str:
    """Render `template` from the folder `templates` of `package`. Values are escaped only in HTML."""
    return "".join(generate(package, template, **values))


def generate(package: str, template: str, /, **values: object) -> Iterator[str]:
    """Render as `render` does, piece by piece, for a file that is too large to hold twice."""
    return _environment(package).get_template(template).generate(values)


@cache
def _environment(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=lambda name: name is not None and name.endswith(".html"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
