"""The joints of an env.yaml: their order, which it lacks, and the regular expressions that name them."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.settings import JOINT_NAMES
from policyport.files.yaml_files import read_yaml
from policyport.robots.formats.records import Entry, Place

_WHERE = (
    "Isaac Lab's env.yaml names joints by regular expressions, and their order lies in the robot's USD file. "
    "It is seldom that of the URDF. In Isaac Lab, print env.unwrapped.scene[{asset!r}].joint_names."
)


class Patterns(Entry):
    """Regular expressions that choose joints."""

    stored_as = str | list[str]

    def all(self) -> list[str]:
        return [self.value] if isinstance(self.value, str) else list(self.value)


class ByPattern(Entry):
    """One value for all joints, or a value for each regular expression."""

    stored_as: ClassVar[Any] = float | dict[str, float]


class RangeByPattern(ByPattern):
    stored_as = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Articulation:
    """Chooses among a robot's joints as Isaac Lab does."""

    names: tuple[str, ...]
    is_whole: bool = True  # else these are only the joints that the policy sees or drives

    def find(self, patterns: Patterns, preserve_order: bool = False) -> list[int]:
        """Give the joints that match, in the robot's order or else in that of the patterns."""
        matches = self._matches(patterns.all(), range(len(self.names)), patterns.place)
        return sorted(
            matches, key=lambda joint: patterns.all().index(matches[joint]) if preserve_order else joint
        )

    def values(self, given: ByPattern, joints: Sequence[int], otherwise: Any) -> list[Any]:
        """Give the value of each of `joints`."""
        if not isinstance(given.value, dict):
            return [given.value if given else otherwise] * len(joints)
        matches = self._matches(given.value, joints, given.place)
        return [given.value[matches[joint]] if joint in matches else otherwise for joint in joints]

    def of_all(self, given: ByPattern) -> list[float]:
        """Give each joint's value, which is zero where none is given."""
        return self.values(given, range(len(self.names)), 0)

    def _matches(self, patterns: Collection[str], joints: Sequence[int], place: Place) -> dict[int, str]:
        """Isaac Lab refuses what this refuses, so the names are then not those of the run."""
        matches: dict[int, str] = {}
        fix = f"Check that joint_names are all of this robot's: {', '.join(self.names)}."
        for pattern in patterns:
            try:
                found = [joint for joint in joints if re.fullmatch(pattern, self.names[joint])]
            except re.error as error:
                raise place.error(f"has {pattern!r}, which is no regular expression ({error})") from None
            if self.is_whole and not found:
                raise place.error(f"has {pattern!r}, which matches no joint", fix)
            if twice := [joint for joint in found if joint in matches]:
                raise place.error(f"matches {self.names[twice[0]]} twice", fix)
            matches |= dict.fromkeys(found, pattern)
        return matches


def articulation_of(file: Path, asset: str, listed: Sequence[str], facts: Facts) -> Articulation:
    """Take the joints from the user, from the run's other files, or else as `listed`, if any are."""
    if JOINT_NAMES.name not in facts.given:
        folder = file.absolute().parent
        stated = dict(_stated_orders(folder.parent, asset)) if folder.name == "params" else {}
        if len(set(stated.values())) > 1:
            raise InputError(f"{' and '.join(stated)} differ in their joints. Say which hold: {JOINT_NAMES}.")
        for source, names in stated.items():
            facts.found(JOINT_NAMES, names, source)
            return Articulation(names)
        if listed:
            return Articulation(tuple(listed), is_whole=False)
    return Articulation(facts.settle(JOINT_NAMES, _WHERE.format(asset=asset)))


def _stated_orders(run: Path, asset: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    from policyport.frontends.onnx.reading import metadata_of

    for path in run.glob("io_descriptors/IO_descriptors.yaml"):
        if names := Entry(read_yaml(path)).get("articulations", asset, "joint_names"):
            yield path.name, JOINT_NAMES.parse(names)
    for path in sorted((*run.glob("*.onnx"), *run.glob("exported/*.onnx"))):
        if names := metadata_of(path).get("joint_names"):
            yield path.name, JOINT_NAMES.parse(names)
