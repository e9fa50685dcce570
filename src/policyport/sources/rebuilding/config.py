"""A training run's config, as plain data. Hydra's references are followed, and nothing is evaluated."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from policyport.contract import settings
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.limits import MAX_NESTING
from policyport.files.pickles import read_inert
from policyport.files.reading import check_file, read_json
from policyport.files.yaml_files import Located, is_blank, line_of, read_yaml

T = TypeVar("T")
D = TypeVar("D")
_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")


@dataclass(frozen=True)
class Config:
    """A Config points to one entry of a config file, which need not exist: `config["policy.activation"]`."""

    origin: str = ""  # empty where the run has no config
    root: Any = None
    path: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path) -> Config:
        if path.suffix.lower() not in (".pkl", ".pickle"):
            return cls(str(path), read_json(path) if path.suffix.lower() == ".json" else read_yaml(path))
        check_file(path)
        with as_input_error(f"{path} is damaged, or no pickle", "Pass the config as YAML."):
            return cls(str(path), read_inert(path.read_bytes()))  # in which an object stays inert

    def __getitem__(self, keys: str) -> Config:
        return replace(self, path=(*self.path, *keys.split(".")))

    def __bool__(self) -> bool:
        """Return whether the config has a value here, even one that is false."""
        return self._find(self.path)[1] not in (None, {})

    def __contains__(self, key: str) -> bool:
        return key in self.parts()

    def __str__(self) -> str:
        return f"{'.'.join(self.path)} in {self.origin}{self.line}"

    @property
    def line(self) -> str:
        """Say where this or the nearest key around it stands, in words that can follow a file's name."""
        ends = range(len(self.path) - 1, -1, -1)
        return next(
            filter(None, (line_of(self._find(self.path[:end])[1], self.path[end]) for end in ends)), ""
        )

    @property
    def is_blank(self) -> bool:
        return is_blank(self._find(self.path[:-1])[1], self.path[-1])

    @property
    def is_list(self) -> bool:
        return isinstance(self._find(self.path)[1], (list, tuple))

    def parts(self) -> dict[str, Config]:
        """Return each entry of a mapping or a list."""
        keys = _entries(self._find(self.path)[1])
        return {key: replace(self, path=(*self.path, key)) for key in keys}

    @property
    def top(self) -> Config:
        """Return the whole file, of which this may be one section."""
        return replace(self, path=())

    def everywhere(self, key: str) -> Iterator[Config]:
        """Find each entry named `key` in the whole file, if that is YAML. No reference is followed."""

        def search(value: Any, path: tuple[str, ...]) -> Iterator[Config]:
            for name, part in value.items() if isinstance(value, Located) else ():
                yield from (
                    [replace(self, path=(*path, key))] if name == key else search(part, (*path, str(name)))
                )

        return search(self.root, ())

    def first(self, *keys: str) -> Config:
        """Take the first of several spellings that has a value."""
        return next(filter(None, map(self.__getitem__, keys)), self[keys[0]])

    def flag(self, default: bool = False) -> bool:
        return self.get(settings.flag, default)

    def value(self, default: Any = None) -> Any:
        return self.get(lambda value: value, default)

    def get(self, parse: Callable[[Any], T], default: D) -> T | D:
        if not self:
            return default
        with as_input_error(f"{self} cannot be read", "Correct it."):
            return parse(self._plain())

    def _plain(self) -> Any:
        value = self._find(self.path)[1]
        if len(self.path) > MAX_NESTING:
            raise ValueError("it holds itself")
        parts = {key: part._plain() for key, part in self.parts().items()}
        return list(parts.values()) if isinstance(value, (list, tuple)) else parts or value

    def _find(self, path: tuple[str, ...], depth: int = 0) -> tuple[tuple[str, ...], Any]:
        """Return the path that `path` leads to through any references, and the value there."""
        place: tuple[str, ...] = ()
        value = self.root
        for key in path:
            place, value = (*place, key), _entries(value).get(key)
            if isinstance(value, str) and ("${" in value or value == "???"):
                place, value = self._follow(place, value, depth)
        return place, value

    def _follow(self, place: tuple[str, ...], text: str, depth: int) -> tuple[tuple[str, ...], Any]:
        if (reference := _REFERENCE.fullmatch(text.strip())) and depth < MAX_NESTING:
            start = place[: -len(reference[1])] if reference[1] else ()
            found = self._find((*start, *reference[2].split(".")), depth + 1)
            if found[1] is not None:
                return found
        raise InputError(
            f"{'.'.join(place)} in {self.origin} is {text}, which the file does not resolve, and the action "
            "depends on it. Write its value there, or pass the resolved config with --config."
        )


def _entries(value: Any) -> dict[str, Any]:
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    return {str(key): part for key, part in value.items()} if isinstance(value, dict) else {}
