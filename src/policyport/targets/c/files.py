"""Putting the header and the source together from templates, kernels, constants and function bodies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from string import Template

from policyport.targets.c import text
from policyport.targets.c.constants import Constants

# Kernels, templates and statements spell the prefix `pp_` and `PP_`. The names of members are not ours.
_OWN_NAME = re.compile(r"(?<![\w.>])(pp|PP)_")
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def write_files(
    stem: Path,
    prefix: str,
    templates: Sequence[str],
    fields: Mapping[str, object],
    kernels: Iterable[str],
    constants: Constants,
) -> None:
    """Write `stem`.h from the first template, and `stem`.c from all, so that it compiles alone."""
    header, *code = (
        Template(_prefixed(_read("templates", name), prefix)).substitute(fields) for name in templates
    )
    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.h").write_text(header, "ascii", newline="\n")
    with Path(f"{stem}.c").open("w", encoding="ascii", newline="\n") as source:
        source.write(header)
        pasted: set[str] = set()
        for kernel in sorted({*kernels, *constants.kernels}):
            source.write(_prefixed(_paste(kernel, pasted), prefix))
        source.writelines(constants.definitions(prefix))
        source.writelines(code)


def statements(lines: Iterable[str], prefix: str) -> str:
    """A function's body, for a template's field."""
    return "\n".join(
        text.indent(line if line.startswith("/*") else _prefixed(line, prefix) for line in lines)
    )


def _prefixed(code: str, prefix: str) -> str:
    return _OWN_NAME.sub(lambda match: f"{prefix if match[1] == 'pp' else prefix.upper()}_", code)


def _paste(kernel: str, pasted: set[str]) -> str:
    """A kernel's text, with that of the kernels it includes, unless they are in the file already."""
    if kernel in pasted:
        return ""
    pasted.add(kernel)
    code = _read("kernels", kernel).removeprefix("#pragma once\n")
    return _INCLUDE.sub(lambda match: _paste(match[1], pasted), code)


def _read(folder: str, name: str) -> str:
    return (resources.files("policyport.targets.c") / folder / name).read_text("ascii")
