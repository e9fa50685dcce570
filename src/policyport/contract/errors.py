"""The errors that policyport raises on purpose."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from policyport.contract.facts import Question
    from policyport.verification.report import Report


class PolicyportError(Exception):
    """Base of every error that policyport raises on purpose."""


class InputError(PolicyportError):
    """Something that the caller gave is wrong. The message names the cause and the fix."""


class MissingFacts(InputError):
    """The action depends on facts that the files do not give.

    `facts` maps the name of each to its usual value, or to None if it has none. That is a suggestion to
    check, since the files cannot confirm it.
    """

    def __init__(self, message: str, facts: Mapping[str, Any], questions: Sequence[Question] = ()) -> None:
        super().__init__(message)
        self.facts, self.questions = dict(facts), questions

    def __reduce__(self) -> tuple[type, tuple[str, dict[str, Any]]]:
        return type(self), (str(self), self.facts)


class VerificationError(PolicyportError):
    """An exported file does not act like the original."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[str, Report]]:
        return type(self), (str(self), self.report)


def first_line(error: BaseException, limit: int = 300) -> str:
    """A foreign error in one line, to quote inside our own message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:limit]}" if lines else type(error).__name__


@contextmanager
def as_input_error(problem: str, fix: str) -> Iterator[None]:
    """Report whatever reading a foreign file or object raises inside as `problem (cause). fix`."""
    try:
        yield
    except PolicyportError:
        raise
    except Exception as error:
        raise InputError(f"{problem} ({first_line(error)}). {fix}") from error


@contextmanager
def calling_user_code(problem: str, fix: str) -> Iterator[None]:
    """Report what the user's code or its framework raises as `problem (cause). fix`. Our bugs pass."""
    try:
        yield
    except Exception as error:
        raise_if_ours(error)
        raise InputError(f"{problem} ({first_line(error)}). {fix}") from error


def raise_if_ours(error: Exception) -> None:
    """Raise `error` again if it is ours: raised on purpose, or with no foreign code on the way to it."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {name.partition(".")[0] for name in callers} - sys.stdlib_module_names
    if isinstance(error, PolicyportError) or packages <= {"policyport", "numpy"}:
        raise error
