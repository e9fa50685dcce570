"""The module's source files, with `$name` where the bundle decides."""

from __future__ import annotations

from importlib import resources
from string import Template


def render(template: str, /, **parts: object) -> str:
    return Template(resources.files(__name__).joinpath(template).read_text(encoding="utf-8")).substitute(
        parts
    )
