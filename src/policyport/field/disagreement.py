"""A log whose actions are not the policy's. A cause counts only if, with it, the whole log agrees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from policyport.field.agreement import Agreement, Referee
from policyport.field.findings import LogFinding, span
from policyport.field.log import ACTION, Log

LOGGED_ACTION = "the logged action"
NONE_FOUND = "none found"
_FEWEST_CHOICES = 3  # that a cause must mend, since one discrete action can come right by chance


@dataclass(frozen=True)
class Disagreement:
    referee: Referee
    log: Log
    found: Agreement  # of the log as it is

    def mended(self, log: Log, referee: Referee | None = None) -> Agreement | None:
        """Replay a corrected log. It must agree, and strictly enough to tell that from how it was."""
        mended = (referee or self.referee).judge(log)
        if not mended.holds:
            return None
        steps = np.flatnonzero(self.found.differs)
        is_told = mended.is_judged[steps] & (mended.allowed[steps] < self.found.errors[steps].max(axis=1) / 2)
        fewest = _FEWEST_CHOICES if self.referee.player.is_discrete.all() else 1
        return mended if is_told.sum() >= max(fewest, len(steps) / 4) else None

    def explained(
        self, name: str, cause: str, text: str, mended: Agreement, elements: Sequence[int] = ()
    ) -> LogFinding:
        curves = {} if name == ACTION else {"the policy's, with this mistake": mended.actions}
        first, last = span(self.found.differs)
        last = last if len(self.found.errors) == len(self.log) else len(self.log) - 1  # the replay gave up
        text += ". With that, the logged actions are the policy's."
        return LogFinding(name, cause, text, (first, last), list(elements), self._curves | curves)

    def unexplained(self, is_out_of_time: bool) -> LogFinding:
        step = int(self.found.differs.argmax())
        errors, tried = self.found.errors[step], "that there was time to try " if is_out_of_time else ""
        text = (
            f"The actions differ from the policy's, first at step {step}, by {errors.max():.2g} of their "
            f"scale. None of the usual mistakes {tried}explains that."
        )
        if not self.log.states_first_start and self.referee.player.has_state:
            text += " If the policy was reset there, say so in a column episode_start."
        elements = np.flatnonzero(errors > self.found.allowed[step]).tolist()
        return LogFinding(ACTION, NONE_FOUND, text, span(self.found.differs), elements, self._curves)

    @property
    def _curves(self) -> dict[str, np.ndarray]:
        return {LOGGED_ACTION: self.log.values[ACTION], "the policy's": self.found.actions}
