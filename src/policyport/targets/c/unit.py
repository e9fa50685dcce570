"""One source file and its header, put together from templates, kernels, constants and functions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path

from policyport.contract.targets import WEIGHTS_SUFFIX
from policyport.targets.c import authorship, text
from policyport.targets.c.constants import Constants
from policyport.templating import generate

# Kernels and statements spell the prefix `pp_` and `PP_`. The names of members are not ours.
_OWN_NAME = re.compile(r"(?<![\w.>])(pp|PP)_")
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


class Unit:
    """The prefix, kernels, constants and functions that the entry points of one C file share."""

    def __init__(self, prefix: str) -> None:
        self.prefix = text.check_prefix(prefix)
        self.kernels = {"vector.h"}
        self.constants = Constants()
        self._functions: dict[tuple[str, ...], str] = {}

    def function(self, kind: str, parameters: str, lines: Sequence[str]) -> str:
        """Name a function with these statements, which is compiled once however often it is called."""
        return self._functions.setdefault((parameters, *lines), f"pp_{kind}{len(self._functions)}")

    def statements(self, lines: Iterable[str]) -> str:
        """Format a function's body, for a template's field."""
        prefixed = (line if line.lstrip().startswith("/*") else self._prefixed(line) for line in lines)
        return "\n".join(text.indent(prefixed))

    def write(self, stem: Path, template: str, fields: Mapping[str, object]) -> None:
        """Write `stem`.h and `stem`.c from the templates of that name. The source compiles alone."""
        pasted: set[str] = set()
        kernels = sorted(self.kernels | self.constants.kernels)
        values = {
            **fields,
            "pp": self.prefix,
            "PP": self.prefix.upper(),
            "kernels": [self._prefixed(_paste(kernel, pasted)) for kernel in kernels],
            "weights": self.constants.file_fields if self.constants.needs_file else None,
            "constants": self.constants.definitions(self.prefix),
            "functions": [
                (self._prefixed(f"PP_OUTLINE void {name}({parameters})"), self.statements(lines))
                for (parameters, *lines), name in self._functions.items()
            ],
        }
        stem.parent.mkdir(parents=True, exist_ok=True)
        weights = Path(f"{stem}{WEIGHTS_SUFFIX}")
        weights.unlink(missing_ok=True)  # in lower precision they may no longer need one
        if self.constants.needs_file:
            self.constants.write_file(weights)
            authorship.record(weights)
        for suffix in (".h", ".c"):
            path = Path(f"{stem}{suffix}")
            with path.open("w", encoding="ascii", newline="\n") as file:
                file.writelines(generate(__package__, template + suffix, **values))
            authorship.record(path)

    def _prefixed(self, code: str) -> str:
        prefixes = {"pp": self.prefix, "PP": self.prefix.upper()}
        return _OWN_NAME.sub(lambda match: f"{prefixes[match[1]]}_", code)


def _paste(kernel: str, pasted: set[str]) -> str:
    """Read a kernel's text, with that of the kernels it includes, unless they are in the file already."""
    if kernel in pasted:
        return ""
    pasted.add(kernel)
    code = (resources.files(__package__) / "kernels" / kernel).read_text("ascii")
    return _INCLUDE.sub(lambda match: _paste(match[1], pasted), code.removeprefix("#pragma once\n"))
