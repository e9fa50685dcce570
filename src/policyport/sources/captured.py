"""What an adapter is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from policyport._version import __version__
from policyport.environments import Environment
from policyport.spec.errors import InputError
from policyport.spec.manifest import Manifest
from policyport.spec.reference import Original
from policyport.spec.signature import TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

    from policyport.sources.learning import Learnable

_FOR_EVERY_SOURCE = ("env", "normalizer", "obs_shape", "outputs", "rename", "trust", "train")


@dataclass(frozen=True)
class SourceOptions:
    env: Environment | None = None
    normalizer: Path | Literal[False] | None = None
    obs_shape: tuple[int, ...] | None = None
    outputs: tuple[str, ...] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    trust: bool = False
    weights: Path | None = None
    example: Any = None
    example_state: Any = None
    head: str | None = None
    sample: bool = False
    task: str | None = None
    context: int | None = None
    return_scale: float | None = None
    train: str | None = None

    def given(self) -> list[str]:
        """The options that differ from their defaults."""
        values = {option.name: getattr(self, option.name) for option in fields(self)}
        off_when_empty = ("outputs", "rename", "trust", "sample")
        return [
            name for name, value in values.items() if (value if name in off_when_empty else value is not None)
        ]

    def refuse_others(self, honoured: Collection[str], source_name: str) -> None:
        """An option that would be silently ignored is a mistake."""
        if others := [name for name in self.given() if name not in (*_FOR_EVERY_SOURCE, *honoured)]:
            raise InputError(f"{flags(others)} does not apply to {source_name}. Leave it out.")


@dataclass(frozen=True)
class Captured:
    graph: ir.Model  # its outputs are the signature's, and then `scores`
    manifest: Manifest
    original: Original
    scores: Mapping[str, TensorSpec] = field(
        default_factory=dict
    )  # by the name of the action that they decide
    fixed_batch: int | None = None
    warnings: tuple[str, ...] = ()
    learnable: Learnable | None = None  # with --train


def flags(options: Collection[str]) -> str:
    return ", ".join(
        f"{name}=" if name.startswith("example") else f"--{name.replace('_', '-')}" for name in options
    )


def versions(*packages: str) -> dict[str, str]:
    """The installed releases of `packages` and of policyport, for the manifest."""
    found = {
        package: release.version for package in packages for release in metadata.distributions(name=package)
    }
    return {"policyport": __version__, **found}
