"""Actions that an engine cannot hand over as they are, so that the game must convert them back.

A game that does not would take other actions than the policy, so no package is written until the user agrees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from policyport.contract.errors import MissingFacts
from policyport.contract.findings import Finding, left_to_user
from policyport.contract.settings import Setting, Settings, flag, refuse_unknown
from policyport.packaging.games.heads import ActionHead

SCALE_ACTIONS = Setting("scale_actions", "true", flag, "whether the game scales each action back from ±1")
SHIFT_CHOICES = Setting("shift_choices", "true", flag, "whether the game adds its start to each choice")


@dataclass(frozen=True)
class Conversion:
    consent: Setting[bool]
    cause: str
    job: str  # what the game must do


def shifts(heads: list[ActionHead]) -> list[Conversion]:
    return [
        Conversion(
            SHIFT_CHOICES,
            f"The engine counts choices from 0, and those of `{head.label}` start elsewhere",
            f"add {head.starts.squeeze().tolist()} to get `{head.label}` from the engine's choice",
        )
        for head in heads
        if not head.is_continuous and head.starts.any()
    ]


def agreed_jobs(
    conversions: Sequence[Conversion], settings: Settings, known: Sequence[Setting[Any]], engine: str
) -> list[Finding]:
    """List what the game must do. Raises MissingFacts, naming all of it, unless `settings` agree to each."""
    refuse_unknown(settings, known, engine)
    answers = {setting: setting.read(settings) for setting in known}
    if refused := [x for x in conversions if not answers[x.consent]]:
        causes = "".join(f"{x.cause}. Your game would have to {x.job}.\n" for x in refused)
        flags = " ".join(dict.fromkeys(str(x.consent) for x in refused))
        raise MissingFacts(
            f"{causes}If your game will do that, package again with: {flags}",
            {x.consent.name: True for x in refused},
        )
    return [left_to_user(x.consent.name.replace("_", "-"), x.job) for x in conversions]
