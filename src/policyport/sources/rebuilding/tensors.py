"""A checkpoint's tensors by name, which remember those that were used."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from policyport.contract.errors import InputError
from policyport.frontends.pytorch.saved_names import remember_names
from policyport.sources.rebuilding.run import AS_LIVE_OBJECT, NotRebuildable
from policyport.sources.torch_weights import Weights, assign, load_file, refuse_unused, some, without_wrappers

L = TypeVar("L", bound=torch.nn.Module)
_MAX_DEPTH = 6


@dataclass(frozen=True)
class SavedTensors:
    """SavedTensors points to a dotted name, which need not exist: `tensors["actor"]["0.weight"]`."""

    origin: str
    by_name: Weights  # of the whole checkpoint
    name: str = ""
    used: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, content: Any, origin: str) -> SavedTensors:
        """Take every tensor in the dicts of `content`, by its dotted name."""
        return cls(origin, dict(_flattened(content, ())))

    @classmethod
    def load(cls, path: Path, trust: bool) -> SavedTensors:
        return cls.of(load_file(path, trust), str(path))

    def __getitem__(self, name: str | int) -> SavedTensors:
        return replace(self, name=f"{self.name}.{name}" if self.name else str(name))

    def __bool__(self) -> bool:
        return self.name in self.by_name or bool(self.state_dict())

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name.partition(".")[0] for name in self.state_dict()))

    def first(self, *names: str) -> SavedTensors:
        """Take the first of several places that holds anything."""
        return next(filter(None, map(self.__getitem__, names)), self[names[0]])

    def state_dict(self) -> Weights:
        start = f"{self.name}." if self.name else ""
        return {name[len(start) :]: x for name, x in self.by_name.items() if name.startswith(start)}

    def take(self, rank: int | None = None) -> torch.Tensor:
        if self.name not in self.by_name:
            raise NotRebuildable(
                f"{self.origin} lacks {self.name}. It holds {some(list(self.by_name))}. If the config is "
                f"another run's, pass this one's with --config. {AS_LIVE_OBJECT}"
            )
        tensor = self.by_name[self.name]
        if rank not in (None, tensor.ndim):
            raise self._wrong_shape(f"{rank} axes")
        self.used.add(self.name)
        return tensor.detach().float()

    def fill(self, layer: L) -> L:
        """Copy the tensors under this name into `layer`."""
        with torch.no_grad():
            for name, place in layer.state_dict().items():
                if (tensor := self[name].take()).shape != place.shape:
                    raise self[name]._wrong_shape(str(tuple(place.shape)))
                place.copy_(tensor)
        remember_names(layer, ((self[name].name, x) for name, x in layer.state_dict().items()))
        return layer

    def set_aside(self) -> None:
        """Count the tensors here as used, since acting is known not to need them."""
        self.used.update([self.name, *(self[name].name for name in self.state_dict())])

    def load_into(self, module: torch.nn.Module) -> None:
        """Fill a live module, which must have a place for each tensor here, and no other."""
        unused = assign(module.state_dict(), [self.state_dict()], self.origin)
        refuse_unused(unused, self.origin)

    def _wrong_shape(self, expected: str) -> InputError:
        return NotRebuildable(
            f"The sizes in {self.origin} disagree: {self.name} has shape "
            f"{tuple(self.by_name[self.name].shape)}, where its layer needs {expected}. {AS_LIVE_OBJECT}"
        )


def _flattened(content: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if isinstance(content, torch.Tensor):
        yield without_wrappers(".".join(path)), content
    elif isinstance(content, Mapping) and len(path) < _MAX_DEPTH:
        for key, part in content.items():
            yield from _flattened(part, (*path, str(key)))
