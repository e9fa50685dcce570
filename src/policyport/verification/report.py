"""The result of verification, as data."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from policyport.contract.branches import BranchCoverage
from policyport.contract.facts import KnownFact
from policyport.contract.findings import LABELS, Finding, Level, lines, read_findings
from policyport.contract.infinity import InfinityLimits
from policyport.contract.readings import UsualReadings
from policyport.contract.records import from_plain
from policyport.contract.reference import Witness

ORIGINAL = "original"
_LISTS = {
    "notes": Level.NOTE,
    "warnings": Level.WARNING,
    "not_checked": Level.NOT_CHECKED,
    "left_to_user": Level.LEFT_TO_USER,
}
_RECORD = "save the real policy's steps with policyport.record and pass --trace."
_IF_ALONE = {
    Witness.OWN: f"Whatever it leaves out is not covered: to cover that, {_RECORD}",
    Witness.READING: f"The framework itself did not run: to hold that reading against it, {_RECORD}",
}


@dataclass(frozen=True)
class Mismatch:
    """The first step at which an export differs."""

    step: int | None  # None where it is a matter of whole episodes
    output: str
    expected: str
    actual: str
    cause: str  # a guess, from the pattern of all the differences

    def __str__(self) -> str:
        where = "" if self.step is None else f"at step {self.step}, "
        return (
            f"{where}{self.output} is {self.actual} where the original gives {self.expected}. "
            f"Likely cause: {self.cause}"
        )


@dataclass(frozen=True)
class Check:
    """One comparison of one target."""

    target: str
    name: str
    steps: int
    max_error: float | None = None  # of continuous outputs, as a share of their scale
    differing: int = 0
    near_ties: int = 0  # discrete actions that differ only where the original's scores tie
    mismatch: Mismatch | None = None
    errors: tuple[float, ...] = ()  # the worst error in each of up to 200 equal spans of steps

    @property
    def passed(self) -> bool:
        return self.mismatch is None


@dataclass
class Report:
    """What was checked and how it went, with everything else that the user should know."""

    tolerance: float
    checks: list[Check] = field(default_factory=list)
    env: str | None = None
    returns: dict[str, list[float]] = field(default_factory=dict)  # by target, and "original"; one per seed
    findings: list[Finding] = field(default_factory=list)
    facts: list[KnownFact] = field(default_factory=list)  # that the export rests on, each with its origin
    witness: list[str] = field(default_factory=list)  # what the files were compared with
    # Where that is the stored trace: the witnesses of the export that wrote it. They were not asked again.
    trace_origin: list[str] = field(default_factory=list)

    branches: list[BranchCoverage] = field(default_factory=list)
    walks: dict[str, dict[str, Any]] = field(default_factory=dict)  # in a scene: as `returns`, with `paths`
    other_walks: list[dict[str, Any]] = field(default_factory=list)  # of the ONNX file, one for each command
    precision: dict[str, dict[str, Any]] = field(default_factory=dict)  # by target: its rule and figures
    infinity: dict[str, InfinityLimits] = field(default_factory=dict)  # for the targets that need limits
    readings: dict[str, UsualReadings] = field(default_factory=dict)  # by input

    def add(self, *findings: Finding) -> None:
        self.findings = list(dict.fromkeys([*self.findings, *findings]))

    def having(self, level: Level) -> list[Finding]:
        return [finding for finding in self.findings if finding.level is level]

    @property
    def notes(self) -> list[str]:
        return lines(self.findings, Level.NOTE)

    @property
    def warnings(self) -> list[str]:
        return lines(self.findings, Level.WARNING)

    @property
    def not_checked(self) -> list[str]:
        return lines(self.findings, Level.NOT_CHECKED)

    @property
    def left_to_user(self) -> list[str]:
        """The parts of acting that the files do not do."""
        return lines(self.findings, Level.LEFT_TO_USER)

    @property
    def coverage(self) -> str:
        """What the verdict covers, in one line."""
        sentences = [f"Witness: {' and '.join(self.witness)}."] if self.witness else []
        for witness, advice in _IF_ALONE.items():
            if self.witness == [witness]:
                sentences.append(advice)
            elif self.witness == [Witness.STORED] and self.trace_origin == [witness]:
                sentences += [f"Its steps came from {witness.value}.", advice]
        by_rule: dict[str, list[str]] = {}
        for target, figures in self.precision.items():
            judge = "the return" if figures["max_loss"] else "the actions' error"
            by_rule.setdefault(f"In {figures['name']}, accepted by {judge}", []).append(target)
        sentences += [f"{rule}: {', '.join(targets)}." for rule, targets in by_rule.items()]
        if self.left_to_user:
            sentences.append(f"{LABELS[Level.LEFT_TO_USER]}{'; '.join(self.left_to_user)}.")
        return " ".join(sentences)

    @property
    def first_witnesses(self) -> list[str]:
        """List what the bundle was compared with when its trace was written."""
        return self.trace_origin if Witness.STORED in self.witness else self.witness

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def mean_returns(self) -> dict[str, float]:
        return {name: statistics.fmean(returns) for name, returns in self.returns.items()}

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        for check, entry in zip(self.checks, data["checks"], strict=True):
            entry["passed"] = check.passed
        complete = {
            "passed": self.passed,
            "coverage": self.coverage,
            **data,
            **{key: lines(self.findings, level) for key, level in _LISTS.items()},
            "mean_returns": self.mean_returns,
        }
        return json.loads(json.dumps(complete), parse_constant=str)  # strict JSON has no NaN or Infinity

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Report:
        """Read a bundle's report.json, in which every check passed."""
        witness = data.get("witness") or [Witness.STORED.value]
        return from_plain(data | {"findings": read_findings(data, _LISTS), "witness": witness}, cls)

    def failure(self) -> str:
        """What went wrong, in a sentence or two."""
        failed = [check for check in self.checks if not check.passed]
        first, others = failed[0], sorted({check.target for check in failed} - {failed[0].target})
        also = f" Also failed: {', '.join(others)}." if others else ""
        return f"{first.target} does not act like the original ({first.name}): {first.mismatch}{also}"
