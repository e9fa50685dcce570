"""What policyport tells the user beside a result.

Every finding leaves the exported files right. Anything that would mean "this may be wrong" is a question
(`contract.facts`) or a refusal instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from policyport.contract.records import from_plain, to_plain


class Level(str, Enum):
    NOTE = "note"  # what was done
    LEFT_TO_USER = "left_to_user"  # a job outside the export, such as repeating an action
    WARNING = "warning"  # the evidence is thinner than usual
    NOT_CHECKED = "not_checked"  # a check that could not be made, and why


LABELS = {
    Level.NOTE: "Note: ",
    Level.LEFT_TO_USER: "Left to you: ",
    Level.WARNING: "Warning: ",
    Level.NOT_CHECKED: "Not checked: ",
}


@dataclass(frozen=True)
class Finding:
    level: Level
    code: str  # stays the same when the text is reworded, so programs can match it
    text: str
    way_on: str = ""  # what the user can do about it
    target: str = ""  # if it concerns only one

    def __str__(self) -> str:
        subject = f"{self.target}: " if self.target else ""
        return f"{subject}{self.text} {self.way_on}".rstrip()

    def to_json(self) -> dict[str, str]:
        return to_plain(self)


def note(code: str, text: str, way_on: str = "", *, target: str = "") -> Finding:
    return Finding(Level.NOTE, code, text, way_on, target)


def left_to_user(code: str, job: str) -> Finding:
    """Name a `job` outside the export, in words that can follow "Left to you:"."""
    return Finding(Level.LEFT_TO_USER, code, job)


def warning(code: str, text: str, way_on: str = "", *, target: str = "") -> Finding:
    return Finding(Level.WARNING, code, text, way_on, target)


def not_checked(code: str, text: str, way_on: str = "", *, target: str = "") -> Finding:
    return Finding(Level.NOT_CHECKED, code, text, way_on, target)


def read_findings(data: Mapping[str, Any], lists: Mapping[str, Level]) -> list[Finding]:
    """Read the findings of a stored manifest or report. Earlier bundles have only these `lists` of texts."""
    if "findings" in data:
        return from_plain(data["findings"], list[Finding])
    texts = {level: from_plain(data.get(key, []), list[str]) for key, level in lists.items()}
    return [Finding(level, "stored", text) for level, listed in texts.items() for text in listed]


def lines(findings: Iterable[Finding], *levels: Level) -> list[str]:
    """Spell out the findings of these `levels`, each once."""
    return list(dict.fromkeys(str(finding) for finding in findings if finding.level in levels))
