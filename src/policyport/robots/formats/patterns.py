"""The regular expressions by which the configs of Isaac Lab and mjlab name joints."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from policyport.robots.formats.records import Entry, Joints, Place, Record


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


class Asset(Record, kw_only=True):
    """The `asset_cfg` of a term."""

    harmless = None
    name: str = "robot"
    joint_names: Patterns = Patterns()
    joint_ids: Entry = Entry()
    preserve_order: bool = False


@dataclass(frozen=True)
class Articulation:
    """Chooses among a robot's joints as Isaac Lab and mjlab do."""

    names: tuple[str, ...]
    is_whole: bool = True  # else these are only the joints that the policy sees or drives

    def find(self, patterns: Patterns, preserve_order: bool = False) -> list[int]:
        """Give the joints that match, in the robot's order or else in that of the patterns."""
        matches = self._matches(patterns.all(), range(len(self.names)), patterns.place)
        return sorted(
            matches, key=lambda joint: patterns.all().index(matches[joint]) if preserve_order else joint
        )

    def chosen_by(self, asset: Asset) -> list[int]:
        if asset.joint_names:
            return self.find(asset.joint_names, asset.preserve_order)
        ids = asset.joint_ids.read_as(list[int | None]) if asset.joint_ids else [None]
        if None in ids:  # a slice
            return list(range(len(self.names))[slice(*ids[:3])])
        return list(asset.joint_ids.read_as(Joints).among(len(self.names)))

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
        """The simulator refuses what this refuses, so the names are then not those of the run."""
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
