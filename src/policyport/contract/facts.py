"""A fact is known, or it is asked for.

A fact is anything that changes the action and that the policy's tensors do not show, such as an activation or
a normaliser. It comes from the files, from the user or from evidence. A framework's usual value is only ever
a suggestion in the question.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from policyport.contract.errors import InputError, MissingFacts
from policyport.contract.settings import NORMALIZER, Setting, Settings
from policyport.shell import command_line

T = TypeVar("T")
_MOST_TRIALS = 500  # each loads the policy again


class Origin(str, Enum):
    FILES = "files"  # or the live object
    USER = "user"
    EVIDENCE = "evidence"


@dataclass(frozen=True)
class KnownFact:
    name: str
    value: str  # as --set takes it
    origin: Origin
    source: str = ""  # the file that states it, or the recording that shows it

    def __str__(self) -> str:
        origins = {Origin.FILES: f"from {self.source}", Origin.EVIDENCE: f"as {self.source} shows"}
        return f"{self.name}={self.value}, {origins.get(self.origin, 'as you said')}"


@dataclass(frozen=True)
class Question:
    """An open fact. Its values are in the form that `--set` takes."""

    setting: Setting[Any]
    where: str  # sentences on why it is open, and where the user finds it
    usual: Any = None
    possible: Sequence[Any] = ()  # what evidence may choose from

    def __str__(self) -> str:
        usual = (
            "" if self.usual is None else f" The usual value is {as_typed(self.usual, self.setting.name)}."
        )
        return f"{self.setting.name}: {self.setting.meaning}.{usual}\n  {self.where}"


class Facts:
    """The facts of one reading of a policy: the known ones with their origins, and the open ones."""

    def __init__(self, given: Settings | None = None) -> None:
        self.given = dict(given or {})  # by the user, or by evidence
        self.open: dict[str, Question] = {}
        self._shown_by: dict[str, str] = {}
        self._in_files: dict[str, KnownFact] = {}
        self._fruitless: list[str] = []
        self._standing: dict[str, Question] = {}
        self.used: set[str] = set()  # the names of the facts that this reading has needed

    def settle(self, setting: Setting[T], where: str, usual: Any = None, possible: Sequence[Any] = ()) -> T:
        """Give a fact that the files lack: as the user or evidence gave it, or else open a question.

        An open fact gets a stand-in value, so that loading goes on and meets the other open facts. A policy
        that was loaded so is never exported.

        Raises:
            MissingFacts: The fact is open, and no value can stand in.
        """
        self.used.add(setting.name)
        if (given := setting.read(self.given)) is not None:
            return given
        self.open.setdefault(setting.name, Question(setting, where, usual, tuple(possible)))
        if usual is None and not possible:
            raise self.question()
        return setting.parse(possible[0] if usual is None else usual)

    def choose(
        self, setting: Setting[str], choices: Sequence[str], where: str, usual: str | None = None
    ) -> str:
        """Take the only one of `choices`, or settle which it is."""
        if len(choices) == 1 and setting.name not in self.given:
            return choices[0]
        listed = f"Choose from: {', '.join(choices)}."
        if (choice := self.settle(setting, f"{where} {listed}", usual, choices)) not in choices:
            raise InputError(f"--set {setting.name}={choice} names nothing. {where} {listed}")
        return choice

    def found(self, setting: Setting[Any], value: Any, source: str) -> None:
        """Record what the file or live object `source` says. What the user gave counts before it."""
        value = as_typed(value, setting.name)
        self._in_files[setting.name] = KnownFact(setting.name, value, Origin.FILES, source)

    def keep_open(self) -> None:
        """Carry the questions so far into every later reading, which will not meet their cause again."""
        self._standing = dict(self.open)

    def assuming(self, values: Settings) -> Facts:
        """Start another reading of the policy, with what has been given so far and `values`."""
        other = Facts({**self.given, **values})
        other._shown_by, other._fruitless = dict(self._shown_by), list(self._fruitless)
        other.open, other._standing = dict(self._standing), self._standing
        return other

    def try_against(self, evidence: str, agrees: Callable[[Facts], bool], but: Collection[str] = ()) -> bool:
        """Try the possible values of the open facts, and settle each that only one value explains.

        Args:
            evidence: What to call the recorded actions.
            agrees: Reads the policy with the given facts, and says whether it then takes those actions.
            but: The names of facts that this evidence cannot show.

        Returns:
            Whether any was settled. The policy must then be read again.
        """
        asked = [x for name, x in self.open.items() if x.possible and name not in (*but, *self._standing)]
        if not asked or math.prod(len(x.possible) for x in asked) > _MOST_TRIALS:
            return False
        names = [x.setting.name for x in asked]
        trials = (dict(zip(names, x, strict=True)) for x in itertools.product(*(x.possible for x in asked)))
        fitting = [values for values in trials if agrees(self.assuming(values))]
        if not fitting:
            self._fruitless.append(evidence)
            return False
        is_any_settled = False
        for question in asked:
            name = question.setting.name
            left = list(dict.fromkeys(values[name] for values in fitting))
            if len(left) == 1:
                self.given[name], self._shown_by[name], is_any_settled = left[0], evidence, True
                del self.open[name]
            elif question.usual not in left:
                self.open[name] = replace(question, usual=None)
        return is_any_settled

    def known(self) -> tuple[KnownFact, ...]:
        known = dict(self._in_files)
        for name, value in self.given.items():
            origin = Origin.EVIDENCE if name in self._shown_by else Origin.USER
            # A bundle holds no folder of the machine that exported it.
            text = Path(value).name if name == NORMALIZER.name and value else as_typed(value, name)
            known[name] = KnownFact(name, text, origin, self._shown_by.get(name, ""))
        return tuple(known.values())

    def question(self, stopped_by: InputError | None = None) -> MissingFacts:
        """Ask for every open fact at once. `stopped_by` is an error that the stand-in values led to."""
        questions = list(self.open.values())
        count = "a fact" if len(questions) == 1 else f"{len(questions)} facts"
        lines = [f"The action depends on {count} that the files do not give.", *(f"- {x}" for x in questions)]
        if self._fruitless:
            shown = " or ".join(dict.fromkeys(self._fruitless))
            lines.append(f"None of the values that were tried gives the actions of {shown}.")
        if stopped_by:
            lines.append(f"With stand-ins for what is open, reading stopped at this: {stopped_by}")
        usual = {x.setting.name: x.usual for x in questions}
        lines += ["Check each value, and add to the command:", f"  {flags_for(usual.items())}"]
        return MissingFacts("\n".join(lines), usual, questions)


def flags_for(answers: Iterable[tuple[str, Any]]) -> str:
    """Spell answers as flags to paste. One that is None is left for the user to fill in."""
    words: list[str] = []
    for name, value in answers:
        if name != NORMALIZER.name:
            words += ["--set", f"{name}={'VALUE' if value is None else as_typed(value)}"]
        elif value is False:
            words.append("--no-normalizer")
        else:
            words += ["--normalizer", str(value or "FILE")]
    return command_line(*words)


def as_typed(value: Any, name: str = "") -> str:
    """Write the value of the fact `name` as a user would type it."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, bool):
        return "none" if name == NORMALIZER.name else str(value).lower()
    if isinstance(value, Mapping):
        return ",".join(f"{key}:{as_typed(part).replace(',', 'x')}" for key, part in value.items())
    if isinstance(value, (list, tuple)):
        return ",".join(f"[{as_typed(x)}]" if np.ndim(x) else as_typed(x) for x in value)
    return f"{value:.9g}" if isinstance(value, float) else str(value)
