"""The params/env.yaml of an mjlab run, which has what the metadata of its ONNX file leaves out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from policyport.files.yaml_files import read_yaml
from policyport.robots.formats.imported import OWN_FORMAT
from policyport.robots.formats.patterns import Asset, ByPattern, Patterns, RangeByPattern
from policyport.robots.formats.records import Count, Entry, Place, Record, Seconds, read


class _Parameters(Record, kw_only=True):
    harmless = None
    asset_cfg: Asset = msgspec.field(default_factory=Asset)


class Term(Record, kw_only=True):
    harmless = None
    func: str
    params: Entry = Entry()
    scale: Any = None
    clip: Any = None
    history_length: Count = 0

    @property
    def function(self) -> str:
        """Name one of mjlab's own functions. A user's gives nothing."""
        return self.func.rpartition(".")[2] if self.func.startswith("mjlab.") else ""

    @property
    def asset(self) -> Asset:
        return self.params.read_as(_Parameters).asset_cfg


class _Group(Record, kw_only=True):
    harmless = None
    terms: Entry
    history_length: Count | None = None


class Action(Record, kw_only=True):
    # The metadata has the scale, and joints are driven in the robot's order whatever is preserved.
    harmless = ("scale", "preserve_order", "transmission_type", "class_type", "debug_vis")
    actuator_names: Patterns
    offset: ByPattern = ByPattern()
    clip: RangeByPattern = RangeByPattern()
    use_default_offset: bool = True


@dataclass(frozen=True)
class Config:
    period: float
    terms: dict[str, Term]
    action: Action


def config_beside(file: Path, names: Sequence[str]) -> Config | None:
    """Read the config of the run that `file` lies in, if it has the terms `names`."""
    folder = file.absolute().parent
    path = (folder.parent if folder.name == "exported" else folder) / "params" / "env.yaml"
    config = Entry(read_yaml(path) if path.is_file() else None, Place(str(path)))
    group_name = "actor" if config.get("observations", "actor") else "policy"
    if not config.get("observations", group_name, "terms"):
        return None
    group = config.parts()["observations"].parts()[group_name].read_as(_Group)
    if list(entries := group.terms.parts()) != list(names):
        return None
    terms = {name: entry.read_as(Term) for name, entry in entries.items()}
    if group.history_length is not None:
        for term in terms.values():
            term.history_length = group.history_length
    if len(actions := config.parts().get("actions", Entry()).parts()) != 1:
        raise config.place.error(
            f"has {len(actions)} actions, and mjlab's metadata describes one", OWN_FORMAT
        )
    steps = (config.get("decimation"), config.get("sim", "mujoco", "timestep"))
    period = math.prod(read(steps, tuple[Seconds, Seconds], config.place.of("decimation or timestep")))
    return Config(round(period, 12), terms, next(iter(actions.values())).read_as(Action))
