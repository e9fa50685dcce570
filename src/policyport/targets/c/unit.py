"""One source file and its header, put together from templates, kernels, constants and functions."""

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


class Unit:
    """What the entry points of a file share."""

    def __init__(self, prefix: str) -> None:
        self.prefix = text.check_prefix(prefix)
        self.kernels = {"vector.h"}
        self.constants = Constants()
        self._functions: dict[tuple[str, ...], str] = {}

    def function(self, kind: str, parameters: str, lines: Sequence[str]) -> str:
        """The name of a function with these statements, which is compiled once however often it is called."""
        return self._functions.setdefault((parameters, *lines), f"pp_{kind}{len(self._functions)}")

    def statements(self, lines: Iterable[str]) -> str:
        """A function's body, for a template's field."""
        return "\n".join(
            text.indent(line if line.startswith("/*") else self._prefixed(line) for line in lines)
        )

    def write(self, stem: Path, templates: Sequence[str], fields: Mapping[str, object]) -> None:
        """Write `stem`.h from the first template, and `stem`.c from all, so that it compiles alone."""
        header, *code = (
            Template(self._prefixed(_read("templates", t))).substitute(fields) for t in templates
        )
        stem.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{stem}.h").write_text(header, "ascii", newline="\n")
        with Path(f"{stem}.c").open("w", encoding="ascii", newline="\n") as source:
            source.write(header)
            pasted: set[str] = set()
            for kernel in sorted(self.kernels | self.constants.kernels):
                source.write(self._prefixed(_paste(kernel, pasted)))
            source.writelines(self.constants.definitions(self.prefix))
            for (parameters, *lines), name in self._functions.items():
                head = self._prefixed(f"PP_OUTLINE void {name}({parameters})")
                source.write(f"\n{head} {{\n{self.statements(lines)}\n}}\n")
            source.writelines(code)

    def _prefixed(self, code: str) -> str:
        return _OWN_NAME.sub(
            lambda match: f"{self.prefix if match[1] == 'pp' else self.prefix.upper()}_", code
        )


def _paste(kernel: str, pasted: set[str]) -> str:
    """A kernel's text, with that of the kernels it includes, unless they are in the file already."""
    if kernel in pasted:
        return ""
    pasted.add(kernel)
    code = _read("kernels", kernel).removeprefix("#pragma once\n")
    return _INCLUDE.sub(lambda match: _paste(match[1], pasted), code)


def _read(folder: str, name: str) -> str:
    return (resources.files("policyport.targets.c") / folder / name).read_text("ascii")
